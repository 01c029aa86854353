"""One trace of five owners' jobs, and the arithmetic on what they noted as they ran."""
