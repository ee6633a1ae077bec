"""An average pool over small windows of channels-last maps."""
