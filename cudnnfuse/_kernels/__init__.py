"""The kernel skeletons that several ops share. They name no op."""
