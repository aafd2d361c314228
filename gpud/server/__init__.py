"""Talks: the socket, who is calling, the verbs, and the loop that joins the other parts."""
