"""A store for ranks that another launcher started, so that no agent hosts one."""
