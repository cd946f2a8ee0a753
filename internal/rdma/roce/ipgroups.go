package roce

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"ipoibd/verbs"
)

// IPGroups is the Membership of a real network device. It holds memberships on unbound
// sockets, which receive nothing, and opens another whenever net.core.optmem_max lets the
// others hold no more. One goroutine calls its methods.
type IPGroups struct {
	ifindex int
	sockets []int
	holder  map[verbs.GID]int // the socket that joined each group
}

// OpenIPGroups returns the Membership of a network device. The caller closes it.
func OpenIPGroups(ifindex int) (*IPGroups, error) {
	if ifindex <= 0 {
		return nil, errors.New("the source GID has no network device: choose another GID")
	}
	return &IPGroups{ifindex: ifindex, holder: make(map[verbs.GID]int)}, nil
}

// Join makes the device a member of group, if it is not one yet.
func (g *IPGroups) Join(group verbs.GID) error {
	if _, joined := g.holder[group]; joined {
		return nil
	}
	for _, socket := range g.sockets {
		if err := g.joinOn(socket, group); !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.ENOBUFS) {
			return err
		}
	}
	socket, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("join %v: open an IPv6 socket: %w", group, err)
	}
	if err := g.joinOn(socket, group); err != nil {
		return errors.Join(err, unix.Close(socket))
	}
	g.sockets = append(g.sockets, socket)
	return nil
}

func (g *IPGroups) joinOn(socket int, group verbs.GID) error {
	if err := g.set(socket, unix.IPV6_JOIN_GROUP, group); err != nil {
		return fmt.Errorf("join %v on network device %d: %w", group, g.ifindex, err)
	}
	g.holder[group] = socket
	return nil
}

// Leave ends the membership of group, if there is one.
func (g *IPGroups) Leave(group verbs.GID) error {
	socket, joined := g.holder[group]
	if !joined {
		return nil
	}
	delete(g.holder, group)
	if err := g.set(socket, unix.IPV6_LEAVE_GROUP, group); err != nil {
		return fmt.Errorf("leave %v on network device %d: %w", group, g.ifindex, err)
	}
	return nil
}

func (g *IPGroups) set(socket, option int, group verbs.GID) error {
	request := unix.IPv6Mreq{Multiaddr: group, Interface: uint32(g.ifindex)}
	return unix.SetsockoptIPv6Mreq(socket, unix.IPPROTO_IPV6, option, &request)
}

// Close leaves every group. It may be repeated.
func (g *IPGroups) Close() error {
	var err error
	for _, socket := range g.sockets {
		err = errors.Join(err, unix.Close(socket))
	}
	g.sockets = nil
	clear(g.holder)
	return err
}
