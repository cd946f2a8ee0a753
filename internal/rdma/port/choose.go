package port

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"ipoibd/internal/rdma/hca"
	"ipoibd/verbs"
)

// candidate is a port and its tables.
type candidate struct {
	device verbs.DeviceAttr
	number uint8
	attr   verbs.PortAttr
	gids   []verbs.GIDEntry
	pkeys  []verbs.PKey
}

func (c candidate) String() string { return fmt.Sprintf("%s:%d", c.device.Name, c.number) }

// address is an IP address of the host.
type address struct {
	ip        netip.Addr
	ifindex   int
	ifname    string
	tentative bool    // duplicate address detection has not passed it
	vlan      bool    // the interface is a VLAN, or a bridge or bond that holds one
	portGUID  [8]byte // of the port under a kernel IPoIB interface
}

// choose picks one of ports, of which there is at least one, and the table entries to use on it.
func choose(o Options, ports []candidate, addresses []address) (candidate, hca.Binding, error) {
	ports, err := narrow(o, ports, addresses)
	if err != nil {
		return candidate{}, hca.Binding{}, err
	}
	// No second choice: a GID that is a moment late must not move the node to another link.
	port := slices.MinFunc(ports, func(a, b candidate) int { return cmp.Compare(a.rank(o), b.rank(o)) })
	binding, err := port.bind(o, addresses)
	return port, binding, err
}

// rank puts active ports before those that are down, and those before ports that can never serve.
func (c candidate) rank(o Options) int {
	switch {
	case c.supports(o) != nil:
		return 2
	case !c.attr.Active:
		return 1
	default:
		return 0
	}
}

// narrow keeps the ports that --device, --listen and --gid allow.
func narrow(o Options, ports []candidate, addresses []address) ([]candidate, error) {
	ports = slices.Clone(ports)
	keep := func(match func(candidate) bool) bool {
		ports = slices.DeleteFunc(ports, func(c candidate) bool { return !match(c) })
		return len(ports) > 0
	}
	where := "any RDMA device"
	if o.Device != "" {
		where = fmt.Sprintf("RDMA device %q", o.Device)
		if !keep(func(c candidate) bool { return c.device.Name == o.Device }) {
			return nil, noSuchDevice(o.Device)
		}
	}
	if o.Port != 0 && !keep(func(c candidate) bool { return c.number == o.Port }) {
		return nil, fmt.Errorf("there is no port %d on %s: name one from `rdma link` in --device", o.Port, where)
	}
	if !slices.ContainsFunc(ports, func(c candidate) bool { return !c.device.IWARP }) {
		return ports, nil // refused by name later, whatever their addresses
	}
	if o.Listen.IsValid() && !keep(func(c candidate) bool { return c.owns(o.Listen, addresses) }) {
		return nil, hca.Absentf("--listen %v is not an address of %s: use an address of a network interface that `rdma link` shows", o.Listen, where)
	}
	if o.GID.IsValid() && !keep(func(c candidate) bool { return len(c.entriesOf(o.GID)) > 0 }) {
		return nil, hca.Absentf("--gid %v is not an InfiniBand or RoCE v2 GID of %s: choose one from `ibv_devinfo -v`", o.GID, where)
	}
	return ports, nil
}

func noSuchDevice(name string) error {
	return hca.Absentf("no RDMA device named %q: name one from `rdma link` in --device, or wait for it with --wait-device", name)
}

func (a address) is(ip netip.Addr) bool {
	zone := ip.Zone()
	return a.ip == ip.WithZone("") && (zone == "" || zone == a.ifname || zone == strconv.Itoa(a.ifindex))
}

// owns reports whether ip is an address of a network interface on the port.
func (c candidate) owns(ip netip.Addr, addresses []address) bool {
	return slices.ContainsFunc(addresses, func(a address) bool {
		return a.is(ip) && slices.ContainsFunc(c.gids, func(g verbs.GIDEntry) bool {
			if c.attr.InfiniBand {
				return a.portGUID == [8]byte(g.GID[8:])
			}
			return a.ifindex == g.Ifindex
		})
	})
}

// entriesOf returns the rows that hold gid, leaving out RoCE v1.
func (c candidate) entriesOf(gid netip.Addr) []verbs.GIDEntry {
	return c.entries(func(addr netip.Addr) bool { return addr == gid.Unmap().WithZone("") })
}

func (c candidate) entries(match func(netip.Addr) bool) []verbs.GIDEntry {
	return slices.DeleteFunc(slices.Clone(c.gids), func(g verbs.GIDEntry) bool {
		return !c.attr.InfiniBand && !g.RoCEv2 || !match(g.GID.Addr())
	})
}

// supports says whether the kind of port allows the configuration at all.
func (c candidate) supports(o Options) error {
	switch {
	case c.device.IWARP:
		return fmt.Errorf("%s is an iWARP device, which is not supported: choose a RoCE or InfiniBand port with --device", c.device.Name)
	case c.attr.InfiniBand && o.RDMACM && (!o.Listen.IsValid() || o.Discovers):
		return fmt.Errorf("on InfiniBand port %v, --cm rdmacm needs --listen and --peer with addresses of kernel IPoIB, and cannot discover: give those, or use --cm native", c)
	}
	return nil
}

func (c candidate) bind(o Options, addresses []address) (hca.Binding, error) {
	if err := c.supports(o); err != nil {
		return hca.Binding{}, err
	}
	if !c.attr.Active {
		remedy := "bring its network interface up and check the cable"
		if c.attr.InfiniBand {
			remedy = "check the cable and that a subnet manager is running"
		}
		return hca.Binding{}, hca.Downf("RDMA port %v is down (%s): %s", c, c.attr.State, remedy)
	}
	gid, err := c.chooseGID(o, addresses)
	if err != nil {
		return hca.Binding{}, err
	}
	pkey, index, err := c.choosePKey(o.PKey)
	if err != nil {
		return hca.Binding{}, err
	}
	return hca.Binding{Port: c.number, Attr: c.attr, GID: gid, PKey: pkey, PKeyIndex: uint16(index)}, nil
}

func (c candidate) chooseGID(o Options, addresses []address) (verbs.GIDEntry, error) {
	listen, listens := o.Listen, o.Listen.IsValid()
	if listens && slices.ContainsFunc(addresses, func(a address) bool { return a.is(listen) && a.tentative }) {
		return verbs.GIDEntry{}, stillTentative(listen, c)
	}
	all := c.entries(netip.Addr.IsValid)
	switch {
	case c.attr.InfiniBand && o.GID.IsValid():
		return c.entriesOf(o.GID)[0], nil // narrow saw it
	case c.attr.InfiniBand:
		// The architecture puts the port's own GID in row 0; the others are aliases.
		if i := slices.IndexFunc(all, func(g verbs.GIDEntry) bool { return g.Index == 0 }); i >= 0 {
			return all[i], nil
		}
		return verbs.GIDEntry{}, hca.Absentf("RDMA port %v has no GID yet: check that a subnet manager is running", c)
	case o.GID.IsValid():
		entries := c.entriesOf(o.GID)
		if len(entries) > 1 { // a VLAN shares its link-local address with the interface beneath
			addresses = onSegment(o, addresses)
		}
		return c.firstReady(entries, addresses,
			hca.Absentf("--gid %v is not an address of the network interface of %v: add it, choose another, or name a VLAN with --listen", o.GID, c))
	case o.Discovers:
		// IPoIB's groups are IPv6 addresses, so their source must be one too.
		linkLocal := c.entries(func(a netip.Addr) bool { return a.Is6() && a.IsLinkLocalUnicast() })
		return c.firstReady(linkLocal, onSegment(o, addresses),
			hca.Absentf("RDMA port %v has no link-local RoCE v2 GID, which discovery needs: enable IPv6 on its network interface, name a VLAN with --listen, or use --peer", c))
	case listens:
		return c.firstReady(c.entriesOf(listen), onSegment(o, addresses),
			hca.Absentf("RDMA port %v has no RoCE v2 GID for --listen %v: check `ibv_devinfo -v`; RoCE v1 is not supported", c, listen))
	default:
		routable := c.entries(func(a netip.Addr) bool { return !a.IsLinkLocalUnicast() })
		return c.firstReady(append(routable, all...), onSegment(o, addresses),
			hca.Absentf("RDMA port %v has no RoCE v2 GID: give its network interface an IP address, or name a VLAN with --listen", c))
	}
}

// onSegment keeps the addresses of the interface that has --listen, or without that, those on no VLAN.
// A port lists its VLANs' GIDs too, and one that is ready sooner must not draw the node there.
func onSegment(o Options, addresses []address) []address {
	listen, listens := o.Listen, o.Listen.IsValid()
	named := map[int]bool{}
	for _, a := range addresses {
		if a.is(listen) {
			named[a.ifindex] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(addresses), func(a address) bool {
		return listens && !named[a.ifindex] || !listens && a.vlan
	})
}

// firstReady returns the first RoCE GID that can send and receive. The kernel also lists
// a GID made from the MAC address when the interface has no such address, and tentative ones.
func (c candidate) firstReady(entries []verbs.GIDEntry, addresses []address, none error) (verbs.GIDEntry, error) {
	for _, entry := range entries {
		for _, a := range addresses {
			if a.ip != entry.GID.Addr() || a.ifindex != entry.Ifindex {
				continue
			}
			if !a.tentative {
				return entry, nil
			}
			none = stillTentative(a.ip, c)
		}
	}
	return verbs.GIDEntry{}, none
}

func stillTentative(ip netip.Addr, c candidate) error {
	return hca.Downf("address %v of RDMA port %v is still tentative: wait for duplicate address detection, or look for dadfailed in `ip address`", ip, c)
}

// choosePKey finds a partition whatever the membership, and prefers full. RoCE has only the
// default partition, so there any other --pkey just names the overlay's groups and connections.
func (c candidate) choosePKey(pkey verbs.PKey) (held verbs.PKey, index int, err error) {
	const full, defaultPKey = 0x8000, 0xffff
	for _, want := range []verbs.PKey{pkey | full, pkey &^ full} {
		if i := slices.Index(c.pkeys, want); i >= 0 && want&^full != 0 {
			return want, i, nil
		}
	}
	if i := slices.Index(c.pkeys, defaultPKey); i >= 0 && !c.attr.InfiniBand {
		return pkey | full, i, nil
	}
	return 0, 0, hca.Absentf("P_Key %#04x is not in the table of RDMA port %v: add the port to that partition in the subnet manager, or change --pkey", pkey, c)
}
