package tun

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/host"
)

// hop is one next hop of a route.
type hop struct {
	index int32
	via   netip.Addr
}

// route is a unicast route as the kernel reports it.
type route struct {
	destination   netip.Prefix
	table, metric uint32
	marked        bool
	hops          []hop
	nexthopID     uint32 // stands for hops when net.ipv4.nexthop_compat_mode is off
}

// hopBy returns the first of the route's next hops that leaves by an interface.
func (r route) hopBy(index int32) (hop, bool) {
	for _, h := range r.hops {
		if h.index == index {
			return h, true
		}
	}
	return hop{}, false
}

func parseRoute(body []byte) (r route, ok bool) {
	if len(body) < unix.SizeofRtMsg {
		return r, false
	}
	header := nl.DeserializeRtMsg(body)
	var destination netip.Addr
	switch header.Family {
	case unix.AF_INET:
		destination = netip.IPv4Unspecified()
	case unix.AF_INET6:
		destination = netip.IPv6Unspecified()
	}
	if !destination.IsValid() || header.Type != unix.RTN_UNICAST || header.Flags&unix.RTM_F_CLONED != 0 {
		return r, false
	}
	r.table, r.marked = uint32(header.Table), header.Protocol == protocol
	var only hop
	for kind, value := range attributes(body, unix.SizeofRtMsg) {
		switch kind {
		case unix.RTA_DST:
			destination = address(value)
		case unix.RTA_TABLE:
			r.table = number(value)
		case unix.RTA_PRIORITY:
			r.metric = number(value)
		case attrRouteNexthopID:
			r.nexthopID = number(value)
		case unix.RTA_MULTIPATH:
			r.hops = parseMultipath(value)
		default:
			only.parse(kind, value)
		}
	}
	if only.index != 0 {
		r.hops = append(r.hops, only)
	}
	r.destination = netip.PrefixFrom(destination, int(header.Dst_len))
	return r, r.destination.IsValid()
}

func (h *hop) parse(kind uint16, value []byte) {
	switch kind {
	case unix.RTA_OIF:
		h.index = int32(number(value))
	case unix.RTA_GATEWAY:
		h.via = address(value)
	case unix.RTA_VIA: // a gateway of the other family, after that family's number
		h.via = address(value[min(2, len(value)):])
	}
}

func parseMultipath(value []byte) (hops []hop) {
	for record := range records(value, unix.SizeofRtNexthop) {
		h := hop{index: int32(number(record[4:]))}
		for kind, value := range attributes(record, unix.SizeofRtNexthop) {
			h.parse(kind, value)
		}
		hops = append(hops, h)
	}
	return hops
}

// routes returns the unicast routes of every table that have a next hop on the interface.
func (r *rtnetlink) routes(index int32) ([]route, error) {
	var found []route
	for _, af := range []uint8{unix.AF_INET, unix.AF_INET6} {
		filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: af, Type: unix.RTN_UNICAST}}
		bodies, err := r.dump(unix.RTM_GETROUTE, filter, nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(index))))
		if err != nil {
			return nil, err
		}
		for _, body := range bodies {
			// Asked for a family that it lacks, the kernel answers with all the others.
			if route, ok := parseRoute(body); ok && body[0] == af {
				found = append(found, route)
			}
		}
	}
	if err := r.resolveNexthops(found); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(found, func(route route) bool {
		_, ours := route.hopBy(index)
		return !ours
	}), nil
}

// nexthopFilter is a struct nhmsg that matches every nexthop object.
type nexthopFilter [8]byte

func (f nexthopFilter) Len() int          { return len(f) }
func (f nexthopFilter) Serialize() []byte { return f[:] }

// resolveNexthops fills in the hops of routes that only name a nexthop object.
func (r *rtnetlink) resolveNexthops(routes []route) error {
	unresolved := func(route route) bool { return route.nexthopID != 0 && len(route.hops) == 0 }
	if !slices.ContainsFunc(routes, unresolved) {
		return nil
	}
	bodies, err := r.dump(unix.RTM_GETNEXTHOP, nexthopFilter{})
	if err != nil {
		return err
	}
	hops, members := map[uint32]hop{}, map[uint32][]uint32{}
	for _, body := range bodies {
		id, h, group := parseNexthop(body)
		if group == nil {
			hops[id], group = h, []uint32{id}
		}
		members[id] = group
	}
	for i, route := range routes {
		if unresolved(route) {
			for _, id := range members[route.nexthopID] {
				routes[i].hops = append(routes[i].hops, hops[id])
			}
		}
	}
	return nil
}

func parseNexthop(body []byte) (id uint32, h hop, group []uint32) {
	const memberSize = 8 // struct nexthop_grp, which begins with the ID
	for kind, value := range attributes(body, len(nexthopFilter{})) {
		switch kind {
		case unix.NHA_ID:
			id = number(value)
		case unix.NHA_OIF:
			h.index = int32(number(value))
		case unix.NHA_GATEWAY:
			h.via = address(value)
		case unix.NHA_GROUP:
			for member := range slices.Chunk(value, memberSize) {
				group = append(group, number(member))
			}
		}
	}
	return id, h, group
}

// bestRoutes keeps one route for each destination. A packet does not say which table chose
// it, so the main table is preferred, and then the lowest metric. It reorders routes.
func bestRoutes(routes []route, index int32) []host.Route {
	rank := func(r route) uint64 {
		if r.table == unix.RT_TABLE_MAIN {
			return uint64(r.metric)
		}
		return 1<<32 | uint64(r.metric)
	}
	slices.SortStableFunc(routes, func(a, b route) int {
		return cmp.Or(a.destination.Compare(b.destination), cmp.Compare(rank(a), rank(b)))
	})
	best := make([]host.Route, 0, len(routes))
	for i, r := range routes {
		if i == 0 || r.destination != routes[i-1].destination {
			h, _ := r.hopBy(index)
			best = append(best, host.Route{Destination: r.destination, Via: h.via})
		}
	}
	return best
}

func (r *rtnetlink) routeRequest(kind, flags int, index int32, prefix netip.Prefix) *nl.NetlinkRequest {
	header := &nl.RtMsg{RtMsg: unix.RtMsg{
		Family:   uint8(family(prefix.Addr())),
		Dst_len:  uint8(prefix.Bits()),
		Table:    unix.RT_TABLE_MAIN,
		Protocol: protocol,
		Scope:    unix.RT_SCOPE_LINK,
		Type:     unix.RTN_UNICAST,
	}}
	return r.request(kind, flags, header,
		nl.NewRtAttr(unix.RTA_DST, prefix.Addr().AsSlice()),
		nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(index))))
}
