"""The mean over each map of a norm's activation, which is itself never written."""
