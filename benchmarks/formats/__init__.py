"""What each format of masters and state costs in memory, in accuracy and in time."""
