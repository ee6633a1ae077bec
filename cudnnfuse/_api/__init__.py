"""The public functions and the module. Arguments are checked here, once."""
