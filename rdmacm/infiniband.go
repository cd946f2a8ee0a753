package rdmacm

/*
#include <endian.h>
#include <string.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>

// Port 0 in a bind asks for any free one.
static struct sockaddr_storage ib_address(const void *gid, uint16_t pkey, uint16_t port, uint8_t traffic_class) {
	union { struct sockaddr_storage any; struct sockaddr_ib ib; } a = {};
	a.ib.sib_family = AF_IB;
	a.ib.sib_pkey = htobe16(pkey);
	a.ib.sib_flowinfo = htobe32((uint32_t)traffic_class << 20);
	a.ib.sib_sid = htobe64(RDMA_IB_IP_PS_TCP | port);
	a.ib.sib_sid_mask = ~0ull;
	memcpy(&a.ib.sib_addr, gid, sizeof a.ib.sib_addr);
	return a.any;
}

static int join(struct rdma_cm_id *id, struct sockaddr *group, int send_only) {
	struct rdma_cm_join_mc_attr_ex attr = {
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = send_only ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : RDMA_MC_JOIN_FLAG_FULLMEMBER,
		.addr = group,
	};
	return rdma_join_multicast_ex(id, &attr, NULL);
}

static struct rdma_ud_param *ud_param(struct rdma_cm_event *event) { return &event->param.ud; }
static struct rdma_ib_addr *ib_addr(struct rdma_cm_id *id) { return &id->route.addr.addr.ibaddr; }
static uint16_t swap16(uint16_t v) { return be16toh(v); }
static uint32_t swap32(uint32_t v) { return be32toh(v); }
*/
import "C"

import (
	"net/netip"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"ipoibd/verbs"
)

// The events of a membership. One that was joined ends with MulticastError and ENETRESET when
// the subnet manager has forgotten it.
const (
	MulticastJoin  EventType = C.RDMA_CM_EVENT_MULTICAST_JOIN
	MulticastError EventType = C.RDMA_CM_EVENT_MULTICAST_ERROR
)

// IBAddr is an address in the TCP port space that needs no IP (AF_IB). A REQ between two of
// them has 92 bytes of private data, since the kernel puts no IP header in front.
type IBAddr struct {
	GID  verbs.GID
	PKey verbs.PKey
	Port uint16
	// TrafficClass, of a source, is what ResolveRoute asks the subnet administrator for.
	TrafficClass uint8
}

func (a IBAddr) sockaddr() *C.struct_sockaddr {
	gid := a.GID
	raw := C.ib_address(unsafe.Pointer(&gid), C.uint16_t(a.PKey), C.uint16_t(a.Port), C.uint8_t(a.TrafficClass)) //nolint:gocritic // it sees cgo's generated code
	return (*C.struct_sockaddr)(unsafe.Pointer(&raw))
}

// BindIB is Bind for an IBAddr.
func (id *ID) BindIB(addr IBAddr) error { return id.bind(addr.sockaddr()) }

// ResolveIB is ResolveAddr for an IBAddr. It asks nobody.
func (id *ID) ResolveIB(from, to IBAddr) error {
	return id.resolve(from.sockaddr(), to.sockaddr(), time.Second)
}

// PeerGID returns the other side's port, from AddrResolved or ConnectRequest on.
func (id *ID) PeerGID() verbs.GID {
	if id.id == nil {
		return verbs.GID{}
	}
	return verbs.GID(C.ib_addr(id.id).dgid)
}

// Route is a path record.
type Route struct {
	SLID           verbs.LID
	Vector         verbs.AddressVector // without Port, GIDIndex and SourcePathBits
	MTU            verbs.MTU
	PacketLifetime uint8
}

// Route returns what RouteResolved found.
func (id *ID) Route() (route Route, ok bool) {
	if id.id == nil || id.id.route.num_paths == 0 {
		return Route{}, false
	}
	p := id.id.route.path_rec
	return Route{
		SLID: verbs.LID(C.swap16(p.slid)),
		Vector: verbs.AddressVector{
			DLID: verbs.LID(C.swap16(p.dlid)), SL: uint8(p.sl), StaticRate: uint8(p.rate),
			Global: p.hop_limit > 0, DGID: verbs.GID(p.dgid), HopLimit: uint8(p.hop_limit),
			TrafficClass: uint8(p.traffic_class), FlowLabel: uint32(C.swap32(p.flow_label)),
		},
		MTU: verbs.MTU(p.mtu), PacketLifetime: uint8(p.packet_life_time),
	}, true
}

// SetRoute takes the place of ResolveRoute on InfiniBand. It asks nobody, and ends in RouteResolved.
func (id *ID) SetRoute(route Route) error {
	return id.call("rdma_set_option", func() (C.int, error) {
		const exactly, reversible = 2 << 6, 1 << 7
		ends, v := C.ib_addr(id.id), route.Vector
		hopLimit := uint32(0) // from which alone the kernel decides on a GRH
		if v.Global {
			hopLimit = uint32(max(v.HopLimit, 1))
		}
		data := C.struct_ibv_path_data{
			flags: C.IBV_PATH_FLAG_GMP | C.IBV_PATH_FLAG_PRIMARY | C.IBV_PATH_FLAG_BIDIRECTIONAL,
			path: C.struct_ibv_path_record{
				dgid: ends.dgid, sgid: ends.sgid, pkey: ends.pkey,
				dlid: C.swap16(C.uint16_t(v.DLID)), slid: C.swap16(C.uint16_t(route.SLID)),
				flowlabel_hoplimit: C.swap32(C.uint32_t(v.FlowLabel<<8 | hopLimit)),
				tclass:             C.uint8_t(v.TrafficClass),
				reversible_numpath: reversible | 1,
				qosclass_sl:        C.swap16(C.uint16_t(v.SL)),
				mtu:                exactly | C.uint8_t(route.MTU),
				rate:               exactly | C.uint8_t(v.StaticRate),
				packetlifetime:     exactly | C.uint8_t(route.PacketLifetime),
			},
		}
		rc, errno := C.rdma_set_option(id.id, C.RDMA_OPTION_IB, C.RDMA_OPTION_IB_PATH, unsafe.Pointer(&data), C.sizeof_struct_ibv_path_data) //nolint:gocritic // it sees cgo's generated code
		return rc, errno
	})
}

// Join makes the port of a kernel IPoIB interface a member of any group in that interface's
// partition, until the ID is closed. The group is created if need be, with the parameters of the
// interface's broadcast group. The kernel counts its users, so the interface's own memberships
// are safe. It ends in MulticastJoin or MulticastError.
//
// It fails with EADDRNOTAVAIL until the kernel has those parameters. They are kept for as long
// as the interface or some ID has asked for that broadcast group.
func (c *Channel) Join(ifindex int, group verbs.GID, sendOnly bool) (*ID, error) {
	id, err := c.newID(C.RDMA_PS_IPOIB)
	if err != nil {
		return nil, err
	}
	// A link-local address binds by its zone alone, so the interface need not have it.
	err = id.Bind(netip.AddrPortFrom(netip.MustParseAddr("fe80::1").WithZone(strconv.Itoa(ifindex)), 0))
	if err == nil {
		err = id.fixQKey()
	}
	if err == nil {
		err = id.call("rdma_join_multicast_ex", func() (C.int, error) {
			rc, errno := C.join(id.id, IBAddr{GID: group}.sockaddr(), C.int(flag(sendOnly)))
			return rc, errno
		})
	}
	if err != nil {
		_ = id.Close() // the first error is the one to report
		return nil, err
	}
	return id, nil
}

// fixQKey has the kernel copy the broadcast group's Q_Key into the ID. While the interface's own
// join is unanswered that is zero, and a join would then end in a kernel warning and no event.
func (id *ID) fixQKey() error {
	return id.call("rdma_init_qp_attr", func() (C.int, error) {
		attr, mask := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT}, C.int(0)
		rc, errno := C.rdma_init_qp_attr(id.id, &attr, &mask)
		if rc == 0 && attr.qkey == 0 {
			return -1, syscall.EADDRNOTAVAIL
		}
		return rc, errno
	})
}

func groupOf(event *C.struct_rdma_cm_event) (verbs.AddressVector, verbs.QKey) {
	param := C.ud_param(event)
	return vectorOf(param.ah_attr), verbs.QKey(param.qkey)
}
