"""Select the rows that each member of an ensemble is fitted on."""
