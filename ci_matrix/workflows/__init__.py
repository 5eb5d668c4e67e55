"""The one analyser, which turns a workflow into its jobs, runners, software and steps."""
