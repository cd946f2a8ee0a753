package neighbour

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
)

// localAddr is the state of one of our own addresses.
type localAddr struct {
	announcements int       // still to be sent
	due           time.Time // the next of them
	reported      time.Time // when Link.Duplicate was last called
}

// SetAddresses names the addresses to answer for, each with the length of its subnet.
// New ones are announced, and probed for in case another node has them too.
func (t *Table) SetAddresses(now time.Time, addrs []netip.Prefix) {
	t.prefixes = slices.DeleteFunc(slices.Clone(addrs), func(p netip.Prefix) bool { return !isHost(p.Addr()) })
	slices.SortFunc(t.prefixes, netip.Prefix.Compare)

	previous := t.local
	t.local = make(map[netip.Addr]*localAddr, len(t.prefixes))
	for _, prefix := range t.prefixes {
		ip := prefix.Addr()
		t.local[ip] = previous[ip]
		if t.local[ip] == nil {
			t.local[ip] = &localAddr{announcements: Announcements, due: now}
		}
		if e := t.entries[ip]; e != nil { // the address has moved here
			t.lose(e, false)
		}
	}
	t.announceDue(now)
}

// SetRouter sets the router flag of our advertisements. IPv6 hosts drop a default router
// whose advertisements lack it (RFC 4861 §7.2.5).
func (t *Table) SetRouter(router bool) { t.router = router }

// Announce treats every address as new, for when earlier announcements may not have been heard.
func (t *Table) Announce(now time.Time) {
	for _, a := range t.local {
		a.announcements, a.due = Announcements, now
	}
	t.announceDue(now)
}

// Groups returns the IPv6 groups to listen to, sorted: all-nodes, and the solicited-node
// group of each address. ARP needs only the broadcast group.
func (t *Table) Groups() []netip.Addr {
	groups := []netip.Addr{netip.IPv6LinkLocalAllNodes()}
	for _, prefix := range t.prefixes {
		if prefix.Addr().Is6() {
			groups = append(groups, wire.SolicitedNode(prefix.Addr()))
		}
	}
	slices.SortFunc(groups, netip.Addr.Compare)
	return slices.Compact(groups)
}

func (t *Table) announceDue(now time.Time) {
	t.nextAnnounce = time.Time{}
	for _, prefix := range t.prefixes {
		a := t.local[prefix.Addr()]
		if a.announcements > 0 && !a.due.After(now) {
			a.announcements--
			a.due = now.Add(AnnounceInterval)
			t.probe(prefix.Addr())
			t.announce(prefix.Addr())
		}
		if a.announcements > 0 {
			t.nextAnnounce = deadline.Earliest(t.nextAnnounce, a.due)
		}
	}
}

// duplicate notes that another node claims ip. We neither give it up nor defend it:
// the first would let any node take an address, and the second would never end.
func (t *Table) duplicate(now time.Time, ip netip.Addr, by wire.LinkAddr) {
	t.cfg.Stats.Count(stats.EventDuplicateAddress)
	if a := t.local[ip]; a.reported.IsZero() || now.Sub(a.reported) >= DuplicateGap {
		a.reported = now
		t.link.Duplicate(ip, by)
	}
}

// sourceFor chooses the address from which to ask for target: one of ours on its subnet,
// hint before others, since the target will want to know that one next.
func (t *Table) sourceFor(target, hint netip.Addr) netip.Addr {
	var onSubnet, linkLocal netip.Addr
	for _, prefix := range t.prefixes {
		ip := prefix.Addr()
		switch {
		case prefix.Contains(target) && (ip == hint || !onSubnet.IsValid()):
			onSubnet = ip
		case ip.Is6() && ip.IsLinkLocalUnicast():
			linkLocal = ip
		}
	}
	switch {
	case onSubnet.IsValid():
		return onSubnet
	case target.Is4():
		// A probe is answered even where a reverse-path filter would refuse our other addresses.
		return netip.IPv4Unspecified()
	case linkLocal.IsValid():
		return linkLocal
	default:
		return t.standInAddress()
	}
}

// standInAddress makes a link-local address from the ends of our GID and QPN. Asking from
// the unspecified address instead would make a node that is still probing give up its own.
func (t *Table) standInAddress() netip.Addr {
	link := t.cfg.Self.Link.Bytes()
	ip := [16]byte{0xfe, 0x80}
	copy(ip[8:13], link[wire.LinkAddrLen-5:])
	copy(ip[13:], link[1:4])
	return netip.AddrFrom16(ip)
}
