"""Publications: a release with its evidence, as files that another home verifies and pulls."""
