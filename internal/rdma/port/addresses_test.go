package port

import (
	"errors"
	"net"
	"testing"

	"github.com/vishvananda/netlink"

	"ipoibd/internal/rdma/hca"
)

func addrOn(index int) netlink.Addr {
	return netlink.Addr{IPNet: &net.IPNet{IP: net.IPv4(192, 0, 2, byte(index))}, LinkIndex: index}
}

func TestInterruptedDumps(t *testing.T) {
	read := func(interruptions int) ([]Address, error) {
		return hostAddresses(func() ([]netlink.Link, []netlink.Addr, error) {
			if interruptions--; interruptions >= 0 {
				return nil, nil, netlink.ErrDumpInterrupted
			}
			return []netlink.Link{&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 2}}}, []netlink.Addr{addrOn(2)}, nil
		})
	}
	if got, err := read(2); err != nil || len(got) != 1 {
		t.Errorf("after two: %v, %v", got, err)
	}
	if _, err := read(1000); !errors.Is(err, hca.ErrDown) {
		t.Errorf("without end: %v", err)
	}
}

func TestVLANsAreKnown(t *testing.T) {
	got := addressesOf([]netlink.Link{
		&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 2}},
		&netlink.Vlan{LinkAttrs: netlink.LinkAttrs{Index: 3, ParentIndex: 2, MasterIndex: 4}},
		&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Index: 4}},
	}, []netlink.Addr{addrOn(2), addrOn(3), addrOn(4)})
	if len(got) != 3 || got[0].VLAN || !got[1].VLAN || !got[2].VLAN {
		t.Errorf("got %+v", got)
	}
}
