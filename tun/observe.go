package tun

import (
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/host"
)

// Observation is the interface at one moment.
type Observation struct {
	host.State
	Up bool

	// Each address, and each destination in the main table, with whether we added it.
	addresses, routes map[netip.Prefix]bool
	lostLinkLocal     bool
}

// Observe reads what the host has on the interface now. The error matches os.ErrClosed
// if the interface was deleted, or moved to another namespace.
func (d *Device) Observe() (Observation, error) {
	d.watch.known.Store(nil)
	// This waits for any change in progress, whose news may have been sent before its end.
	link, err := d.link()
	if err != nil {
		return Observation{}, err
	}
	o := Observation{State: host.State{MTU: link.Attrs().MTU}, Up: link.Attrs().Flags&net.FlagUp != 0}
	o.Router = d.rt.forwardsIPv6(d.index.Load())
	if o.addresses, o.lostLinkLocal, err = d.surveyAddresses(); err != nil {
		return Observation{}, err
	}
	o.Addresses = slices.SortedFunc(maps.Keys(o.addresses), netip.Prefix.Compare)
	routes, err := d.readRoutes()
	if err != nil {
		return Observation{}, err
	}
	o.routes, o.Routes = mainTable(routes), bestRoutes(routes, d.index.Load())
	if o.Groups, err = d.Groups(); err != nil {
		return Observation{}, err
	}
	d.watch.known.Store(&o.Routes)
	return o, nil
}

func (d *Device) link() (netlink.Link, error) {
	// The queues are asked as well, since another interface may have been given our index.
	if err := ioctlFlags(d.anchor, unix.TUNGETIFF, "", 0); err != nil {
		return nil, d.failed("look up", errGone)
	}
	link, err := d.links.LinkByIndex(int(d.index.Load()))
	if err != nil {
		return nil, d.failed("look up", err)
	}
	return link, nil
}

func (d *Device) readAddresses() (map[netip.Prefix]bool, error) {
	addresses, err := d.rt.addresses(d.index.Load())
	if err != nil {
		return nil, d.failed("list the addresses of", err)
	}
	for prefix := range d.added {
		if _, present := addresses[prefix]; present {
			addresses[prefix] = true
		} else {
			delete(d.added, prefix)
		}
	}
	return addresses, nil
}

func (d *Device) readRoutes() ([]route, error) {
	routes, err := d.rt.routes(d.index.Load())
	if err != nil {
		return nil, d.failed("list the routes of", err)
	}
	return routes, nil
}

// mainTable returns the destinations in the main table, and for each whether we added it.
func mainTable(routes []route) map[netip.Prefix]bool {
	destinations := make(map[netip.Prefix]bool, len(routes))
	for _, r := range routes {
		if r.table == unix.RT_TABLE_MAIN {
			destinations[r.destination] = destinations[r.destination] || r.marked
		}
	}
	return destinations
}
