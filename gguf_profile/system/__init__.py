"""What Linux says of this machine: sysfs, RAM and cgroups, and CPU affinity."""
