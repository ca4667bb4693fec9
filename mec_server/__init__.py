"""The daemon that runs outer loops, screens updates and keeps the federation's records."""
