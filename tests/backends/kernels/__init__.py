"""Each of the back end's special methods is really chosen, and gives the reference's answer."""
