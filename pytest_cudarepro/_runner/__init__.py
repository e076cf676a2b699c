"""Taking a test from its admission to its reports, in the parent. The hooks call `Runner`."""
