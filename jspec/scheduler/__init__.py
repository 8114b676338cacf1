"""Which sequences run next, and which slots and pages they hold. It touches no tensor."""
