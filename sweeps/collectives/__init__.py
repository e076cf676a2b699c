"""Every form of every collective, against its definition."""
