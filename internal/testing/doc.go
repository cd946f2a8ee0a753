// Package testing holds the test rigs, none of which is linked into the daemon.
//
//	fake        a fabric, adapters and a TUN queue in memory
//	contract    clauses that the fakes and the real drivers must both meet
//	sim         many nodes on the fake fabric, under seeded faults
//	lab         guests under QEMU with real RDMA drivers, and the switch between them
//	e2e         the real binary in the lab
//	compat      the promises of earlier releases
//	cmd         the demo, the benchmarks, and programs that run in guests
//	hosttest    a private network namespace for a package's tests
//	rxetest     SoftRoCE for the tests that run inside a guest
//	transcript  golden files of message exchanges
package testing
