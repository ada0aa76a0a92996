"""What every judge shares: measures, limits, tolerance rules, traits of ops, findings and the verdict."""
