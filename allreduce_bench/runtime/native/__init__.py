"""The C core, and what turns tapes into its instructions."""
