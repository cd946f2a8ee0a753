package agent

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Network is the underlay of one guest.
type Network struct {
	Address    netip.Prefix
	MTU        int
	Device     string      // the RDMA device to add, if any
	InfiniBand *InfiniBand // set if rdma_rxe is the lab's InfiniBand adapter
}

// InfiniBand is how the lab's adapter behaves.
type InfiniBand struct {
	RequireGRH bool
	FirstQPN   uint32
}

// Configure brings up eth0, and the RDMA device on it.
func (*Agent) Configure(n Network, _ *None) error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	eth, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	address := &net.IPNet{IP: n.Address.Addr().AsSlice(), Mask: net.CIDRMask(n.Address.Bits(), 32)}
	if err := errors.Join(
		os.Chmod("/dev/net/tun", 0o666), // as udev would
		os.WriteFile("/proc/sys/net/ipv6/conf/eth0/accept_dad", []byte("0"), 0),
		netlink.LinkSetUp(lo),
		netlink.LinkSetMTU(eth, n.MTU),
		netlink.LinkSetUp(eth),
		netlink.AddrAdd(eth, &netlink.Addr{IPNet: address}),
		awaitLinkLocal(eth),
		n.InfiniBand.configure(eth),
	); err != nil || n.Device == "" {
		return err
	}
	return addRXE(n.Device)
}

func (ib *InfiniBand) configure(cable netlink.Link) error {
	if ib == nil {
		return nil
	}
	const parameters = "/sys/module/rdma_rxe/parameters/"
	const queuedFrames = math.MaxInt16 // the most that Linux allows
	return errors.Join(
		os.WriteFile(parameters+"grh_required", strconv.AppendBool(nil, ib.RequireGRH), 0),
		os.WriteFile(parameters+"first_qpn", fmt.Append(nil, ib.FirstQPN), 0),
		// InfiniBand loses nothing to congestion, but the default queue drops what has waited long.
		netlink.LinkSetTxQLen(cable, queuedFrames),
		netlink.QdiscReplace(&netlink.GenericQdisc{
			QdiscAttrs: netlink.QdiscAttrs{LinkIndex: cable.Attrs().Index, Parent: netlink.HANDLE_ROOT},
			QdiscType:  "pfifo",
		}),
	)
}

func awaitLinkLocal(link netlink.Link) error {
	for range 1000 {
		addresses, _ := netlink.AddrList(link, netlink.FAMILY_V6)
		if len(addresses) > 0 && addresses[0].Flags&unix.IFA_F_TENTATIVE == 0 {
			return nil
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.New("eth0 got no link-local address")
}

func addRXE(name string) error {
	request := nl.NewNetlinkRequest(nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT|nl.RDMA_NLDEV_CMD_NEWLINK, unix.NLM_F_ACK)
	request.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_DEV_NAME, nl.ZeroTerminated(name)))
	request.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_LINK_TYPE, nl.ZeroTerminated("rxe")))
	request.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_NDEV_NAME, nl.ZeroTerminated("eth0")))
	if _, err := request.Execute(unix.NETLINK_RDMA, 0); err != nil {
		return fmt.Errorf("add %s: %w", name, err)
	}
	return nil
}
