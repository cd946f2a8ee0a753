// Package rdma has no code. Its folders hold the contracts through which the daemon uses RDMA, and
// the drivers that fill them. The rest of the daemon calls only the contracts, so that tests can put a
// simulated fabric beneath it.
//
//	contract    what it stands for          drivers
//	hca         one port of an adapter      hca/adapter (verbs), rxe (SoftRoCE's quirks on top of it)
//	signalling  the connection handshake    kernelcm (librdmacm), ibcm (our own, over mad)
//	subnet      paths and multicast groups  sa (InfiniBand, over mad), roce
//	mad         management datagrams        mad/umad
//
// Package port chooses a port and opens it with the right driver of hca. Each driver takes its own
// options, and none knows the daemon's configuration.
package rdma
