package sa

import (
	"fmt"

	"ipoibd/internal/rdma/mad"
	"ipoibd/verbs"
)

// The attribute IDs.
const (
	attributePath   mad.Attribute = 0x35
	attributeMember mad.Attribute = 0x38
)

// Offsets in the body of an SA MAD, which starts with an RMPP header that one record does not need.
const (
	maskOffset   = 24
	recordOffset = 32
)

// components says which fields of a request's record count, a bit for each.
type components uint64

const (
	pathDGID         components = 1 << 2
	pathSGID         components = 1 << 3
	pathTrafficClass components = 1 << 10
	pathReversible   components = 1 << 11
	pathCount        components = 1 << 12
	pathPKey         components = 1 << 13
	pathSL           components = 1 << 15

	memberMGID         components = 1 << 0
	memberPortGID      components = 1 << 1
	memberQKey         components = 1 << 2
	memberMTU          components = 3 << 4 // with its selector
	memberTrafficClass components = 1 << 6
	memberPKey         components = 1 << 7
	memberRate         components = 3 << 8 // with its selector
	memberSL           components = 1 << 12
	memberFlowLabel    components = 1 << 13
	memberHopLimit     components = 1 << 14
	memberJoinState    components = 1 << 16

	// memberIdentity is enough for a group that exists; with memberParameters, a join creates it.
	memberIdentity   = memberMGID | memberPortGID | memberPKey | memberJoinState
	memberParameters = memberQKey | memberMTU | memberTrafficClass | memberRate | memberSL | memberFlowLabel | memberHopLimit
)

// selectExactly asks for the very MTU or rate that is given.
const selectExactly = 2

// joinState is a set of the ways in which a port belongs to a group.
type joinState uint8

const (
	fullMember         joinState = 1 << 0
	sendOnlyFullMember joinState = 1 << 3
)

// firstGroupLID is where unicast LIDs end. Multicast ones end before the permissive LID.
const (
	firstGroupLID verbs.LID = 0xc000
	permissiveLID verbs.LID = 0xffff
)

type record interface {
	attribute() mad.Attribute
	layout(mad.Codec)
}

// route holds the fields that both records have.
type route struct {
	lid                        verbs.LID
	pkey                       verbs.PKey
	mtu                        verbs.MTU
	rate, lifetime             uint8
	sl, trafficClass, hopLimit uint8
	flowLabel                  uint32
}

func (r *route) validMTU() bool { return r.mtu >= verbs.MTU256 && r.mtu <= verbs.MTU4096 }

// pathRecord is the way from one port to another.
type pathRecord struct {
	route
	dgid, sgid verbs.GID
	slid       verbs.LID
	reversible bool
	count      uint8
}

func (*pathRecord) attribute() mad.Attribute { return attributePath }

func (r *pathRecord) layout(c mad.Codec) {
	mad.Bytes(c, 8, r.dgid[:])
	mad.Bytes(c, 24, r.sgid[:])
	mad.Field(c, 40, 0, 16, &r.lid)
	mad.Field(c, 42, 0, 16, &r.slid)
	mad.Field(c, 44, 4, 20, &r.flowLabel)
	mad.Field(c, 47, 0, 8, &r.hopLimit)
	mad.Field(c, 48, 0, 8, &r.trafficClass)
	mad.Flag(c, 49, 0, &r.reversible)
	mad.Field(c, 49, 1, 7, &r.count)
	mad.Field(c, 50, 0, 16, &r.pkey)
	mad.Field(c, 53, 4, 4, &r.sl)
	mad.Field(c, 54, 2, 6, &r.mtu)
	mad.Field(c, 55, 2, 6, &r.rate)
	mad.Field(c, 56, 2, 6, &r.lifetime)
}

// memberRecord is one port's membership of one group.
type memberRecord struct {
	route
	mgid, portGID             verbs.GID
	qkey                      verbs.QKey
	mtuSelector, rateSelector uint8
	state                     joinState
}

func (*memberRecord) attribute() mad.Attribute { return attributeMember }

func (r *memberRecord) layout(c mad.Codec) {
	mad.Bytes(c, 0, r.mgid[:])
	mad.Bytes(c, 16, r.portGID[:])
	mad.Field(c, 32, 0, 32, &r.qkey)
	mad.Field(c, 36, 0, 16, &r.lid)
	mad.Field(c, 38, 0, 2, &r.mtuSelector)
	mad.Field(c, 38, 2, 6, &r.mtu)
	mad.Field(c, 39, 0, 8, &r.trafficClass)
	mad.Field(c, 40, 0, 16, &r.pkey)
	mad.Field(c, 42, 0, 2, &r.rateSelector)
	mad.Field(c, 42, 2, 6, &r.rate)
	mad.Field(c, 43, 2, 6, &r.lifetime)
	mad.Field(c, 44, 0, 4, &r.sl)
	mad.Field(c, 44, 4, 20, &r.flowLabel)
	mad.Field(c, 47, 0, 8, &r.hopLimit)
	mad.Field(c, 48, 4, 4, &r.state)
}

// message is an SA MAD with one record.
type message struct {
	method mad.Method
	status mad.Status
	tid    uint32 // the half that is ours to choose
	mask   components
	record record
}

func (m *message) encode() *mad.Datagram {
	d := mad.New(mad.Header{
		Class: mad.ClassSA, ClassVersion: mad.ClassVersion, Method: m.method,
		Status: m.status, TID: mad.TID(m.tid), Attribute: m.record.attribute(),
	})
	mad.Field(mad.Encoder(d.Body()), maskOffset, 0, 64, &m.mask)
	m.record.layout(mad.Encoder(d.Body()[recordOffset:]))
	return d
}

func (m *message) asksTheSameAs(other message) bool {
	other.tid = m.tid
	return *m.encode() == *other.encode()
}

func decode(d *mad.Datagram) (message, bool) {
	h, ok := d.Header()
	if !ok || h.Class != mad.ClassSA || h.ClassVersion != mad.ClassVersion {
		return message{}, false
	}
	m := message{method: h.Method, status: h.Status, tid: uint32(h.TID)}
	switch h.Attribute {
	case attributePath:
		m.record = new(pathRecord)
	case attributeMember:
		m.record = new(memberRecord)
	default:
		return message{}, false
	}
	mad.Field(mad.Decoder(d.Body()), maskOffset, 0, 64, &m.mask)
	m.record.layout(mad.Decoder(d.Body()[recordOffset:]))
	return m, true
}

// The statuses of the SA class.
const (
	statusNoResources mad.Status = (iota + 1) << 8
	statusInvalid
	statusNoRecords
	statusTooManyRecords
	statusInvalidGID
	statusTooFewComponents
	statusDenied
)

// refusalError is a status other than success.
type refusalError mad.Status

// temporary reports whether the same request may succeed later.
func (e refusalError) temporary() bool {
	return mad.Status(e)&mad.StatusBusy != 0 || mad.Status(e) == statusNoResources
}

func (e refusalError) Error() string {
	why := "refused the request"
	switch status := mad.Status(e); {
	case e.temporary():
		why = "is busy or out of resources"
	case status == statusNoRecords, status == statusInvalidGID:
		why = "knows no such port in this partition"
	case status == statusTooFewComponents:
		why = "has no such group: enable IPoIB for this partition in the subnet manager"
	case status == statusInvalid, status == statusDenied:
		why = "refused the request: check this port's partition, MTU and rate"
	}
	return fmt.Sprintf("the subnet administrator %s (status 0x%04x)", why, uint16(e))
}
