package tun

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// addresses returns the interface's addresses, and for each whether it bears our mark.
func (r *rtnetlink) addresses(index int32) (map[netip.Prefix]bool, error) {
	filter := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	filter.Index = uint32(index)
	bodies, err := r.dump(unix.RTM_GETADDR, filter)
	if err != nil {
		return nil, err
	}
	found := map[netip.Prefix]bool{}
	for _, body := range bodies {
		if len(body) < unix.SizeofIfAddrmsg {
			continue
		}
		header := nl.DeserializeIfAddrmsg(body)
		if prefix, marked := parseAddress(header, body); prefix.IsValid() && header.Index == uint32(index) {
			found[prefix] = marked
		}
	}
	return found, nil
}

func parseAddress(header *nl.IfAddrmsg, body []byte) (prefix netip.Prefix, marked bool) {
	var local, subnet netip.Addr
	for kind, value := range attributes(body, unix.SizeofIfAddrmsg) {
		switch kind {
		case unix.IFA_LOCAL:
			local = address(value)
		case unix.IFA_ADDRESS:
			subnet = address(value)
		case attrAddressProtocol:
			marked = len(value) == 1 && value[0] == protocol
		}
	}
	if local.IsValid() && local != subnet { // point to point: the length is the far end's
		return netip.PrefixFrom(local, local.BitLen()), marked
	}
	return netip.PrefixFrom(subnet, int(header.Prefixlen)), marked
}

func (r *rtnetlink) addressRequest(kind, flags int, index int32, prefix netip.Prefix) *nl.NetlinkRequest {
	request := r.unmarkedAddressRequest(kind, flags, index, prefix)
	request.AddData(nl.NewRtAttr(attrAddressProtocol, []byte{protocol}))
	return request
}

func (r *rtnetlink) unmarkedAddressRequest(kind, flags int, index int32, prefix netip.Prefix) *nl.NetlinkRequest {
	addr := prefix.Addr()
	header := nl.NewIfAddrmsg(family(addr))
	header.Index, header.Prefixlen = uint32(index), uint8(prefix.Bits())
	request := r.request(kind, flags, header,
		nl.NewRtAttr(unix.IFA_LOCAL, addr.AsSlice()),
		nl.NewRtAttr(unix.IFA_ADDRESS, addr.AsSlice()))
	switch {
	case addr.Is6():
		header.Flags = unix.IFA_F_NODAD // never tentative, so it can be bound at once
	case prefix.Bits() < 31: // longer prefixes have no broadcast address (RFC 3021)
		broadcast := binary.BigEndian.Uint32(addr.AsSlice()) | ^uint32(0)>>prefix.Bits()
		request.AddData(nl.NewRtAttr(unix.IFA_BROADCAST, nl.BEUint32Attr(broadcast)))
	}
	return request
}
