package tun

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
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
	header, values := nl.DeserializeRtMsg(body), attributes(body, unix.SizeofRtMsg)
	var everywhere netip.Addr
	switch header.Family {
	case unix.AF_INET:
		everywhere = netip.IPv4Unspecified()
	case unix.AF_INET6:
		everywhere = netip.IPv6Unspecified()
	}
	if !everywhere.IsValid() || header.Type != unix.RTN_UNICAST || header.Flags&unix.RTM_F_CLONED != 0 {
		return r, false
	}
	r = route{
		destination: netip.PrefixFrom(cmp.Or(address(values[unix.RTA_DST]), everywhere), int(header.Dst_len)),
		table:       cmp.Or(number(values[unix.RTA_TABLE]), uint32(header.Table)),
		metric:      number(values[unix.RTA_PRIORITY]),
		marked:      header.Protocol == protocol,
		nexthopID:   number(values[attrRouteNexthopID]),
	}
	for rest := values[unix.RTA_MULTIPATH]; len(rest) >= unix.SizeofRtNexthop; {
		next := nl.DeserializeRtNexthop(rest).RtNexthop
		if next.Len < unix.SizeofRtNexthop || int(next.Len) > len(rest) {
			break
		}
		r.hops = append(r.hops, hop{next.Ifindex, gateway(attributes(rest[:next.Len], unix.SizeofRtNexthop))})
		rest = rest[next.Len:]
	}
	if index := int32(number(values[unix.RTA_OIF])); index != 0 {
		r.hops = append(r.hops, hop{index, gateway(values)})
	}
	return r, r.destination.IsValid()
}

func gateway(values map[uint16][]byte) netip.Addr {
	var via netlink.Via // a gateway of the other family
	if via.Decode(values[unix.RTA_VIA]) == nil {
		return address(via.Addr)
	}
	return address(values[unix.RTA_GATEWAY])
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
	objects := map[uint32]map[uint16][]byte{}
	for _, body := range bodies {
		values := attributes(body, len(nexthopFilter{}))
		objects[number(values[unix.NHA_ID])] = values
	}
	for i, route := range routes {
		if !unresolved(route) {
			continue
		}
		members := objects[route.nexthopID][unix.NHA_GROUP]
		if members == nil {
			members = nl.Uint32Attr(route.nexthopID)
		}
		const memberSize = 8 // struct nexthop_grp, which begins with the ID
		for member := range slices.Chunk(members, memberSize) {
			values := objects[number(member)]
			routes[i].hops = append(routes[i].hops, hop{int32(number(values[unix.NHA_OIF])), address(values[unix.NHA_GATEWAY])})
		}
	}
	return nil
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

func routeMessage(index int32, prefix netip.Prefix) []nl.NetlinkRequestData {
	header := &nl.RtMsg{RtMsg: unix.RtMsg{
		Family:   uint8(family(prefix.Addr())),
		Dst_len:  uint8(prefix.Bits()),
		Table:    unix.RT_TABLE_MAIN,
		Protocol: protocol,
		Scope:    unix.RT_SCOPE_LINK,
		Type:     unix.RTN_UNICAST,
	}}
	return []nl.NetlinkRequestData{
		header, nl.NewRtAttr(unix.RTA_DST, prefix.Addr().AsSlice()), nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(index))),
	}
}
