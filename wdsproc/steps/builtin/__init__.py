"""The steps that come with wdsproc."""
