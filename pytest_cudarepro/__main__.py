from pytest_cudarepro.cli import main

raise SystemExit(main())
