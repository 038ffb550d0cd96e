"""What is measured: loramux and its peers, behind one interface."""
