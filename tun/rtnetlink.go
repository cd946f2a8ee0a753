package tun

import (
	"encoding/binary"
	"errors"
	"iter"
	"net/netip"
	"slices"
	"syscall"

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

const (
	// batchSize requests go in one write. The socket's buffer holds an error for each.
	batchSize = 64
	// dumpAttempts bounds the retries of a dump that changes keep interrupting.
	dumpAttempts = 3
)

var native = binary.NativeEndian

// rtnetlink makes the requests that package netlink has no call for: batches, dumps that
// the kernel filters, nexthop objects, and marked addresses.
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

func (r *rtnetlink) request(kind, flags int, parts ...nl.NetlinkRequestData) *nl.NetlinkRequest {
	return &nl.NetlinkRequest{
		NlMsghdr: unix.NlMsghdr{Type: uint16(kind), Flags: uint16(unix.NLM_F_REQUEST | flags)},
		Data:     parts,
		Sockets:  map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: &r.handle},
	}
}

// dump returns the bodies of the messages that answer a dump request.
func (r *rtnetlink) dump(kind int, parts ...nl.NetlinkRequestData) (bodies [][]byte, err error) {
	for range dumpAttempts {
		bodies, err = r.request(kind, unix.NLM_F_DUMP, parts...).Execute(unix.NETLINK_ROUTE, 0)
		if !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	return bodies, err
}

// forEach sends one request for each prefix, many to a system call. It goes on past a
// refusal, and tells refused of each.
func (r *rtnetlink) forEach(
	prefixes []netip.Prefix, request func(netip.Prefix) *nl.NetlinkRequest, refused func(netip.Prefix, error),
) {
	for batch := range slices.Chunk(prefixes, batchSize) {
		first := r.handle.Seq + 1
		var out []byte
		for _, prefix := range batch {
			message := request(prefix)
			r.handle.Seq++
			message.Seq = r.handle.Seq
			out = append(out, message.Serialize()...)
		}
		_, err := unix.Write(r.handle.Socket.GetFd(), out)
		if err == nil {
			err = r.takeRefusals(func(seq uint32, err error) {
				if i := seq - first; i < uint32(len(batch)) {
					refused(batch[i], err)
				}
			})
		}
		if err != nil {
			refused(batch[0], err)
		}
	}
}

// takeRefusals need not wait: the kernel has done the requests by the time the write
// returns, and has answered only those that failed.
func (r *rtnetlink) takeRefusals(refused func(seq uint32, err error)) error {
	var buffer [1024]byte
	for {
		n, err := unix.Read(r.handle.Socket.GetFd(), buffer[:])
		if errors.Is(err, unix.EAGAIN) {
			return nil
		}
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return err
		}
		for _, m := range messages {
			if errno := -int32(number(m.Data)); m.Header.Type == unix.NLMSG_ERROR && errno != 0 {
				refused(m.Header.Seq, unix.Errno(errno))
			}
		}
	}
}

// promoteSecondaries stops the removal of one IPv4 address from taking the rest of its
// subnet, and the routes through it, along.
func (r *rtnetlink) promoteSecondaries(index int32) error {
	link := nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index = index
	spec := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	spec.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).
		AddRtAttr(confPromoteSecondaries, nl.Uint32Attr(1))
	_, err := r.request(unix.RTM_SETLINK, unix.NLM_F_ACK, link, spec).Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// forwardsIPv6 reads the interface's IPv6 forwarding setting. The kernel refuses the
// question for an interface without IPv6, which forwards none.
func (r *rtnetlink) forwardsIPv6(index int32) bool {
	request := r.request(unix.RTM_GETNETCONF, 0, &nl.RtGenMsg{RtGenmsg: unix.RtGenmsg{Family: unix.AF_INET6}},
		nl.NewRtAttr(attrNetconfIndex, nl.Uint32Attr(uint32(index))))
	bodies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNETCONF)
	return err == nil && len(bodies) == 1 && netconf(bodies[0], attrNetconfForwarding) != 0
}

// netconf returns one value of an RTM_NEWNETCONF message, or zero if it is absent.
func netconf(body []byte, kind uint16) uint32 { return number(attribute(body, sizeofNetconfmsg, kind)) }

// attribute returns the value of one of the attributes, or nil if it is absent.
func attribute(body []byte, header int, wanted uint16) []byte {
	for kind, value := range attributes(body, header) {
		if kind == wanted {
			return value
		}
	}
	return nil
}

// attributes yields the type and value of each attribute after a header of the given size.
func attributes(body []byte, header int) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for record := range records(body[min(header, len(body)):], unix.SizeofRtAttr) {
			if !yield(native.Uint16(record[2:])&nl.NLA_TYPE_MASK, record[unix.SizeofRtAttr:]) {
				return
			}
		}
	}
}

// records yields the aligned records of b, each of which begins with its 16-bit length.
func records(b []byte, minimum int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for len(b) >= minimum {
			length := int(native.Uint16(b))
			if length < minimum || length > len(b) || !yield(b[:length]) {
				return
			}
			b = b[min((length+3)&^3, len(b)):]
		}
	}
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
