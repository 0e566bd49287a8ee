"""This package starts and supervises ranks, or joins the ranks that another launcher started."""
