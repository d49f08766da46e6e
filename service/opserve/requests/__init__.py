"""From a decoded request to a job."""
