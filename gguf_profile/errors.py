"""The errors that users see. Each message names the cause and the remedy."""


class ProfileError(Exception):
    """Something that the user can mend; printed as one message with no traceback."""

    exit_status = 1


class UsageError(ProfileError):
    """A wrong option or configuration value."""

    exit_status = 2
