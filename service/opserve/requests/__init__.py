"""This package turns a request's body and fields into a job."""
