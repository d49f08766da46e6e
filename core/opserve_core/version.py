"""This module holds the version of both distributions, whose builds read it from here."""

VERSION = "0.3.0"
