"""The version of both distributions. Their builds read it from here."""

VERSION = "0.3.0"
