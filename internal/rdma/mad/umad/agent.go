package umad

/*
#cgo LDFLAGS: -libumad
#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <infiniband/umad.h>

enum { mad_len = 256, gsi_qpn = 1, method_send = 3 };
static const uint32_t gsi_qkey = 0x80010000;

struct address {
	uint8_t gid[16];
	uint32_t flow_label;
	uint16_t lid, pkey_index;
	uint8_t sl, path_bits, global, gid_index, hop_limit, traffic_class;
};

union packet {
	ib_user_mad_t header;
	uint8_t room[sizeof(ib_user_mad_t) + mad_len];
};

// Looked at first because libibumad would complain on standard error, and through libc
// because that is where a fabric simulator steps in.
static int have_module(void) {
	DIR *dir = opendir(SYS_INFINIBAND_MAD);
	if (dir)
		closedir(dir);
	return dir != NULL;
}

// The older of the two calls, which simulators also know. Its errno is the kernel's.
static int register_agent(int port, int class, int version, int listen) {
	long methods[16 / sizeof(long)] = { 1L << method_send };
	return umad_register(port, class, version, 0, listen ? methods : NULL);
}

static int send_mad(int port, int agent, struct address to, const uint8_t *mad, int timeout_ms) {
	union packet p;
	ib_mad_addr_t *a = &p.header.addr;

	memset(&p, 0, sizeof p);
	umad_set_addr(&p, to.lid, gsi_qpn, to.sl, gsi_qkey);
	umad_set_pkey(&p, to.pkey_index);
	a->path_bits = to.path_bits;
	a->grh_present = to.global;
	a->gid_index = to.gid_index;
	a->hop_limit = to.hop_limit;
	a->traffic_class = to.traffic_class;
	a->flow_label = htobe32(to.flow_label);
	memcpy(a->gid, to.gid, sizeof a->gid);
	memcpy(umad_get_mad(&p), mad, mad_len);
	return umad_send(port, agent, &p, mad_len, timeout_ms, 0);
}

// Skips the requests of ours that the kernel hands back when they time out.
static int receive_mad(int port, struct address *from, uint8_t *mad) {
	union packet p;
	ib_mad_addr_t *a = &p.header.addr;

	do {
		int length = mad_len;
		memset(&p, 0, sizeof p);
		if (umad_recv(port, &p, &length, 0) < 0)
			return -1;
	} while (umad_status(&p) != 0);

	*from = (struct address){
		.lid = be16toh(a->lid), .sl = a->sl, .path_bits = a->path_bits, .global = a->grh_present,
		.hop_limit = a->hop_limit, .traffic_class = a->traffic_class, .flow_label = be32toh(a->flow_label),
	};
	memcpy(from->gid, a->gid, sizeof from->gid);
	memcpy(mad, umad_get_mad(&p), mad_len);
	return 0;
}
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"
	"unsafe"

	"ipoibd/internal/rdma/mad"
	"ipoibd/verbs"
)

// agentSpec says where an agent sends from.
type agentSpec struct {
	device       string
	port         uint8
	class        mad.Class
	gidIndex     uint8
	pkeyIndex    uint16
	answerWindow time.Duration
}

// agent is one open umad device node with one registration.
type agent struct {
	spec     agentSpec
	port, id C.int
}

// cause prefers errno, since libibumad's own results mostly hide it.
func cause(result C.int, errno error) error { return cmp.Or[error](errno, syscall.Errno(-result)) }

// openAgent opens an agent. One that listens gets every Send of its class; the others get
// only the responses to their own requests.
func openAgent(spec agentSpec, listen bool) (*agent, error) {
	if C.have_module() == 0 {
		return nil, errNoModule
	}
	device := C.CString(spec.device)
	defer C.free(unsafe.Pointer(device))
	port, errno := C.umad_open_port(device, C.int(spec.port))
	if port < 0 {
		if port != -C.EIO { // which alone means that opening the node failed
			return nil, errNoPort
		}
		return nil, fmt.Errorf("umad_open_port: %w", cause(port, errno))
	}
	id, errno := C.register_agent(port, C.int(spec.class), mad.ClassVersion, C.int(bit(listen)))
	if id < 0 {
		C.umad_close_port(port)
		if listen && errors.Is(errno, syscall.EINVAL) {
			return nil, errTaken
		}
		return nil, fmt.Errorf("umad_register: %w", cause(id, errno))
	}
	return &agent{spec: spec, port: port, id: id}, nil
}

func bit(set bool) C.uint8_t {
	if set {
		return 1
	}
	return 0
}

func (a *agent) pollFD() int { return int(C.umad_get_fd(a.port)) }

func (a *agent) send(to mad.Address, d *mad.Datagram) error {
	address := C.struct_address{
		lid: C.uint16_t(to.LID), sl: C.uint8_t(to.SL), path_bits: C.uint8_t(to.PathBits),
		pkey_index: C.uint16_t(a.spec.pkeyIndex), gid_index: C.uint8_t(a.spec.gidIndex),
		global: bit(to.Global), hop_limit: C.uint8_t(to.HopLimit),
		traffic_class: C.uint8_t(to.TrafficClass), flow_label: C.uint32_t(to.FlowLabel),
	}
	for i, b := range to.GID {
		address.gid[i] = C.uint8_t(b)
	}
	result, errno := C.send_mad(a.port, a.id, address, (*C.uint8_t)(&d[0]), C.int(a.spec.answerWindow.Milliseconds()))
	if result < 0 {
		return fmt.Errorf("umad_send on %s: %w", a.spec.device, cause(result, errno))
	}
	return nil
}

func (a *agent) receive(d *mad.Datagram) (mad.Address, bool, error) {
	var address C.struct_address
	if result, errno := C.receive_mad(a.port, &address, (*C.uint8_t)(&d[0])); result < 0 {
		if errors.Is(errno, syscall.EAGAIN) || errors.Is(errno, syscall.EINTR) {
			return mad.Address{}, false, nil
		}
		return mad.Address{}, false, fmt.Errorf("umad_recv on %s, which may have been removed: %w", a.spec.device, cause(result, errno))
	}
	from := mad.Address{LID: verbs.LID(address.lid), SL: uint8(address.sl), PathBits: uint8(address.path_bits)}
	if address.global != 0 {
		from.Global, from.FlowLabel = true, uint32(address.flow_label)
		from.HopLimit, from.TrafficClass = uint8(address.hop_limit), uint8(address.traffic_class)
		for i, b := range address.gid {
			from.GID[i] = byte(b)
		}
	}
	return from, true, nil
}

// close also ends the registration.
func (a *agent) close() error {
	if result, errno := C.umad_close_port(a.port); result < 0 {
		return fmt.Errorf("umad_close_port on %s: %w", a.spec.device, cause(result, errno))
	}
	return nil
}

// partitionTable returns a port's P_Keys by index.
func partitionTable(deviceName string, port uint8) ([]verbs.PKey, error) {
	device := C.CString(deviceName)
	defer C.free(unsafe.Pointer(device))
	info := new(C.umad_port_t)
	if result := C.umad_get_port(device, C.int(port), info); result < 0 {
		return nil, fmt.Errorf("umad_get_port on %s: %w", deviceName, syscall.Errno(-result))
	}
	defer C.umad_release_port(info)
	pkeys := make([]verbs.PKey, info.pkeys_size)
	for i, pkey := range unsafe.Slice(info.pkeys, info.pkeys_size) {
		pkeys[i] = verbs.PKey(pkey)
	}
	return pkeys, nil
}
