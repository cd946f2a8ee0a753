package tun

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// protocol marks the routes and addresses that we add, so that a later run knows them.
// The number is unassigned, and recalls RFC 4391.
const protocol = 91

// Numbers from the kernel's headers that package unix lacks.
const (
	attrAddressProtocol    = 11      // IFA_PROTO
	attrRouteNexthopID     = 30      // RTA_NH_ID
	confPromoteSecondaries = 20      // IPV4_DEVCONF_PROMOTE_SECONDARIES
	confDisableIPv6        = 26      // DEVCONF_DISABLE_IPV6
	addrGenModeNone        = 1       // IN6_ADDR_GEN_MODE_NONE
	flagIPv6Ready          = 1 << 31 // IF_READY
	attrNetconfIndex       = 1       // NETCONFA_IFINDEX
	attrNetconfForwarding  = 2       // NETCONFA_FORWARDING
	sizeofNetconfmsg       = 4       // with its padding
)

// dumpAttempts bounds the retries of a dump that changes keep interrupting.
const dumpAttempts = 3

var native = binary.NativeEndian

// rtnetlink makes, with the library's package nl, the requests that its high level lacks: for
// nexthop objects and the routes that name them, marked addresses, and per-interface settings.
type rtnetlink struct {
	handle nl.SocketHandle
}

func openRtnetlink() (*rtnetlink, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	// With this the kernel filters dumps by interface. We filter again, so it may fail.
	_ = unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1)
	return &rtnetlink{nl.SocketHandle{Socket: socket}}, nil
}

func (r *rtnetlink) close() { r.handle.Close() }

// execute sends a request and returns the bodies of the messages that answer it.
func (r *rtnetlink) execute(kind, flags int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	request := nl.NewNetlinkRequest(kind, flags)
	request.Data, request.Sockets = parts, map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: &r.handle}
	return request.Execute(unix.NETLINK_ROUTE, 0)
}

func (r *rtnetlink) dump(kind int, parts ...nl.NetlinkRequestData) (bodies [][]byte, err error) {
	for range dumpAttempts {
		if bodies, err = r.execute(kind, unix.NLM_F_DUMP, parts...); !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	return bodies, err
}

func linkHeader(index int32) *nl.IfInfomsg {
	return &nl.IfInfomsg{IfInfomsg: unix.IfInfomsg{Index: index}}
}

// promoteSecondaries stops the removal of one IPv4 address from taking the rest of its
// subnet, and the routes through it, along.
func (r *rtnetlink) promoteSecondaries(index int32) error {
	spec := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	spec.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).
		AddRtAttr(confPromoteSecondaries, nl.Uint32Attr(1))
	_, err := r.execute(unix.RTM_SETLINK, unix.NLM_F_ACK, linkHeader(index), spec)
	return err
}

// forwardsIPv6 reads the interface's IPv6 forwarding setting. The kernel refuses the
// question for an interface without IPv6, which forwards none.
func (r *rtnetlink) forwardsIPv6(index int32) bool {
	bodies, err := r.execute(unix.RTM_GETNETCONF, 0, &nl.RtGenMsg{RtGenmsg: unix.RtGenmsg{Family: unix.AF_INET6}},
		nl.NewRtAttr(attrNetconfIndex, nl.Uint32Attr(uint32(index))))
	return err == nil && len(bodies) == 1 && number(attributes(bodies[0], sizeofNetconfmsg)[attrNetconfForwarding]) != 0
}

// attributes returns, by type, the values that follow a header of the given size. If they are malformed there are none.
func attributes(body []byte, header int) map[uint16][]byte {
	list, _ := nl.ParseRouteAttr(body[min(header, len(body)):])
	values := make(map[uint16][]byte, len(list))
	for _, a := range list {
		values[a.Attr.Type&nl.NLA_TYPE_MASK] = a.Value
	}
	return values
}

// number reads a 32-bit value, or zero from one that is too short.
func number(value []byte) uint32 {
	if len(value) < 4 {
		return 0
	}
	return native.Uint32(value)
}

// address reads an IP address, or the zero Addr from anything else.
func address(value []byte) netip.Addr {
	addr, _ := netip.AddrFromSlice(value)
	return addr
}

func family(addr netip.Addr) int {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
