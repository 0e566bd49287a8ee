"""Starting and supervising ranks, or joining those that another launcher started."""
