package tun

import (
	"crypto/rand"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// surveyAddresses is readAddresses, and also reports whether the interface has lost the IPv6
// link-local address that the kernel gave it. The kernel makes no other until it has been down.
func (d *Device) surveyAddresses() (addresses map[netip.Prefix]bool, lostLinkLocal bool, err error) {
	// Asked first, since the address is made in the step that makes this true.
	made, err := d.rt.madeLinkLocal(d.index.Load())
	if err != nil {
		return nil, false, d.failed("look up", err)
	}
	if addresses, err = d.readAddresses(); err != nil {
		return nil, false, err
	}
	for prefix, ours := range addresses {
		if prefix.Addr().Is6() && prefix.Addr().IsLinkLocalUnicast() {
			if !ours {
				d.linkLocal = prefix
			}
			return addresses, false, nil
		}
	}
	return addresses, made, nil
}

// restoreLinkLocal prefers the address that was lost, which peers may have routes through.
func (d *Device) restoreLinkLocal() error {
	if _, lost, err := d.surveyAddresses(); !lost {
		return err
	}
	if !d.linkLocal.IsValid() {
		random := [16]byte{0xfe, 0x80}
		_, _ = rand.Read(random[8:]) // it never fails
		d.linkLocal = netip.PrefixFrom(netip.AddrFrom16(random), 64)
	}
	// Without our mark, or it would be removed as an address that the settings lack.
	return d.change("add address %s to", unmarkedAddressMessage, unix.RTM_NEWADDR, exclusive, []netip.Prefix{d.linkLocal})
}

// madeLinkLocal reports whether IPv6 has started on the interface, in a mode that makes such an address.
func (r *rtnetlink) madeLinkLocal(index int32) (bool, error) {
	bodies, err := r.execute(unix.RTM_GETLINK, 0, linkHeader(index))
	if err != nil || len(bodies) == 0 {
		return false, err
	}
	families := attributes(attributes(bodies[0], unix.SizeofIfInfomsg)[unix.IFLA_AF_SPEC], 0)
	ipv6 := attributes(families[unix.AF_INET6], 0)
	conf := ipv6[unix.IFLA_INET6_CONF]
	return number(ipv6[unix.IFLA_INET6_FLAGS])&flagIPv6Ready != 0 &&
		number(conf[min(4*confDisableIPv6, len(conf)):]) == 0 &&
		!slices.Equal(ipv6[unix.IFLA_INET6_ADDR_GEN_MODE], []byte{addrGenModeNone}), nil
}
