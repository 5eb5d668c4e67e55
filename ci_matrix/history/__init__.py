"""What finished runs tell: explain, report, traces and exports."""
