"""Each module holds the command of its name. Heavy imports wait until a command runs, so that help is quick."""
