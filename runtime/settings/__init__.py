"""What a user can set, and where each value comes from: a flag, a variable, the settings file or a default."""
