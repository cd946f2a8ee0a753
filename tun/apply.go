package tun

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/host"
)

// exclusive makes a request fail where it would replace something.
const exclusive = unix.NLM_F_CREATE | unix.NLM_F_EXCL

// Settings is what we want on the interface, beside whatever the host adds.
type Settings struct {
	MTU       int
	Addresses []netip.Prefix
	Routes    []netip.Prefix // masked; they go in the main table, on-link
}

// Lacks says in words the first way in which the interface falls short of s, or "" if none.
func (o Observation) Lacks(s Settings) string {
	if !o.Up {
		return "it is down"
	}
	if o.MTU != s.MTU {
		return fmt.Sprintf("its MTU is %d, not %d", o.MTU, s.MTU)
	}
	if missing, _ := difference(o.addresses, s.Addresses); len(missing) > 0 {
		return fmt.Sprintf("address %s is missing", missing[0])
	}
	if missing, _ := difference(o.routes, s.Routes); len(missing) > 0 {
		return fmt.Sprintf("the route to %s is missing", missing[0])
	}
	for _, subnet := range s.subnets() {
		if !slices.ContainsFunc(o.Routes, func(r host.Route) bool { return r.Destination == subnet }) {
			return fmt.Sprintf("the route to %s is missing", subnet)
		}
	}
	return ""
}

// subnets returns the destinations for which the kernel makes routes as the addresses are added.
func (s Settings) subnets() (subnets []netip.Prefix) {
	for _, address := range s.Addresses {
		if subnet := address.Masked(); !subnet.IsSingleIP() && !subnet.Addr().IsUnspecified() {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

// Apply is Converge, but all or nothing: after a failure it puts back what was there.
func (d *Device) Apply(s Settings) error {
	before, err := d.Observe()
	if err != nil {
		return err
	}
	if err = d.Converge(s); err == nil {
		return nil
	}
	_, addresses := difference(before.addresses, nil)
	_, routes := difference(before.routes, nil)
	if undoErr := d.converge(Settings{before.MTU, addresses, routes}, before.Up); undoErr != nil {
		return fmt.Errorf("%w (and undoing the change failed: %w)", err, undoErr)
	}
	return err
}

// Converge brings the interface up, adds what it lacks of s, and removes what this or an
// earlier run added and s does not have. It touches nothing else. It does as much as
// it can and returns the first failure.
func (d *Device) Converge(s Settings) error { return d.converge(s, true) }

func (d *Device) converge(s Settings, up bool) error {
	link, err := d.link()
	if err != nil {
		return err
	}
	setMTU := func() error {
		if err := d.links.LinkSetMTU(link, s.MTU); err != nil {
			return d.failed(fmt.Sprintf("set MTU %d on", s.MTU), err)
		}
		return nil
	}
	// An MTU below 1280 wipes out IPv6, the host's addresses too, and no undoing brings them
	// back. So the MTU is raised first, and lowered last if all else went well.
	if s.MTU > link.Attrs().MTU {
		err = setMTU()
	}
	setState := d.links.LinkSetDown
	if up {
		setState = d.links.LinkSetUp
	}
	if stateErr := setState(link); stateErr != nil {
		return d.failed("set the state of", stateErr)
	}
	err = cmp.Or(err, d.convergeAddresses(s.Addresses), d.convergeRoutes(s))
	if err == nil && s.MTU < link.Attrs().MTU {
		err = setMTU()
	}
	return err
}

func (d *Device) convergeAddresses(wanted []netip.Prefix) error {
	present, err := d.readAddresses()
	if err != nil {
		return err
	}
	missing, surplus := difference(present, wanted)
	// New addresses come before old ones go, since the last IPv4 address takes every route
	// with it. But IPv6 cannot hold one address under two lengths.
	var early, late []netip.Prefix
	for _, old := range surplus {
		if old.Addr().Is6() && slices.ContainsFunc(missing, func(p netip.Prefix) bool { return p.Addr() == old.Addr() }) {
			early = append(early, old)
		} else {
			late = append(late, old)
		}
	}
	for _, prefix := range missing {
		d.added[prefix] = true
	}
	return cmp.Or(
		d.change("remove address %s from", d.rt.addressRequest, unix.RTM_DELADDR, 0, early),
		d.change("add address %s to", d.rt.addressRequest, unix.RTM_NEWADDR, exclusive, missing),
		d.change("remove address %s from", d.rt.addressRequest, unix.RTM_DELADDR, 0, late))
}

func (d *Device) convergeRoutes(s Settings) error {
	routes, err := d.readRoutes()
	if err != nil {
		return err
	}
	// The kernel does not make a subnet's route again once it is flushed, so one of ours stands in.
	// Any table counts, since a VRF takes those routes into its own.
	flushed := slices.DeleteFunc(s.subnets(), func(subnet netip.Prefix) bool {
		return slices.ContainsFunc(routes, func(r route) bool { return r.destination == subnet && !r.marked })
	})
	missing, surplus := difference(mainTable(routes), slices.Concat(s.Routes, flushed))
	return cmp.Or(
		d.change("add a route to %s on", d.rt.routeRequest, unix.RTM_NEWROUTE, exclusive, missing),
		d.change("remove the route to %s from", d.rt.routeRequest, unix.RTM_DELROUTE, 0, surplus))
}

// difference returns what is wanted and not present, and what is present, ours and not wanted.
func difference(present map[netip.Prefix]bool, wanted []netip.Prefix) (missing, surplus []netip.Prefix) {
	keep := make(map[netip.Prefix]bool, len(wanted))
	for _, prefix := range wanted {
		if _, ok := present[prefix]; !ok && !keep[prefix] {
			missing = append(missing, prefix)
		}
		keep[prefix] = true
	}
	for prefix, ours := range present {
		if ours && !keep[prefix] {
			surplus = append(surplus, prefix)
		}
	}
	return missing, surplus
}

type requestMaker func(kind, flags int, index int32, prefix netip.Prefix) *nl.NetlinkRequest

// change makes one kind of request for every prefix, and words the first failure.
func (d *Device) change(action string, maker requestMaker, kind, flags int, prefixes []netip.Prefix) (first error) {
	request := func(prefix netip.Prefix) *nl.NetlinkRequest { return maker(kind, flags, d.index.Load(), prefix) }
	d.rt.forEach(prefixes, request, func(prefix netip.Prefix, err error) {
		alreadyRemoved := flags != exclusive && (errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EADDRNOTAVAIL))
		if first == nil && !alreadyRemoved {
			first = d.failed(fmt.Sprintf(action, prefix), withRemedy(err, prefix))
		}
	})
	return first
}

func withRemedy(err error, prefix netip.Prefix) error {
	switch {
	case errors.Is(err, unix.EEXIST):
		return fmt.Errorf("the host already has another (%w): remove that one, or change the configuration", err)
	case prefix.Addr().Is6() && (errors.Is(err, unix.EACCES) || errors.Is(err, unix.EOPNOTSUPP)):
		return fmt.Errorf("IPv6 is disabled (%w): set the sysctl net.ipv6.conf.default.disable_ipv6 to 0", err)
	}
	return err
}
