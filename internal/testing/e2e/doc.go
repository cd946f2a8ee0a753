// Package e2e has only tests. They run the real binary in the lab's guests, and judge it from outside.
//
//	traffic     what it carries and forwards, and how it starts and is operated
//	lifecycle   peers and fabrics that fail and return, and leaks
//	link        discovery among daemons and with Linux's ib_ipoib
//	infiniband  the default mode beside ib0, under OpenSM
//	operator    a session at the command line
package e2e
