package ibcm

import (
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// commID names one end of a connection. Zero means "not known yet".
type commID uint32

// serviceID names what a REQ asks for. IPoIB's is a prefix and the acceptor's UD QPN.
type serviceID uint64

// Linux listens on, and dials, a prefix with the digits of RFC 4755 §3.5's first byte swapped.
const (
	serviceLinux serviceID = 0x10 << 56
	serviceRFC   serviceID = 0x01 << 56
)

// The attribute IDs.
const (
	attributeREQ mad.Attribute = iota + 0x10
	attributeMRA
	attributeREJ
	attributeREP
	attributeRTU
	attributeDREQ
	attributeDREP
)

// subject is the message that an MRA or a REJ is about.
type subject uint8

const (
	aboutREQ subject = iota
	aboutREP
	aboutOther
)

// The reject reasons that callers need not tell apart.
const (
	rejectCommID    signalling.RejectReason = 6
	rejectTransport signalling.RejectReason = 9
	rejectGID       signalling.RejectReason = 12
	rejectMTU       signalling.RejectReason = 26
)

const (
	transportRC = 0
	// permissiveLID in a REQ says to take the LID from the packet that carried it.
	permissiveLID verbs.LID = 0xffff
)

// message is the body of a CM MAD. Fields that RC without RDMA reads or alternate paths
// does not use are sent as zero and ignored.
type message interface {
	kind() (mad.Attribute, stats.Message)
	layout(mad.Codec)
}

func encode(tid mad.TID, m message) *mad.Datagram {
	attribute, _ := m.kind()
	d := mad.New(mad.Header{
		Class: mad.ClassCM, ClassVersion: mad.ClassVersion, Method: mad.MethodSend,
		TID: tid, Attribute: attribute,
	})
	m.layout(mad.Encoder(d.Body()))
	return d
}

func decode(d *mad.Datagram) (tid mad.TID, m message, ok bool) {
	h, ok := d.Header()
	if !ok || h.Class != mad.ClassCM || h.ClassVersion != mad.ClassVersion || h.Method != mad.MethodSend {
		return 0, nil, false
	}
	switch h.Attribute {
	case attributeREQ:
		m = new(req)
	case attributeMRA:
		m = new(mra)
	case attributeREJ:
		m = new(rej)
	case attributeREP:
		m = new(rep)
	case attributeRTU:
		m = new(rtu)
	case attributeDREQ:
		m = new(dreq)
	case attributeDREP:
		m = new(drep)
	default:
		return 0, nil, false
	}
	m.layout(mad.Decoder(d.Body()))
	return h.TID, m, true
}

// ends starts every message but the REQ.
type ends struct{ sender, recipient commID }

func (e ends) swapped() ends { return ends{sender: e.recipient, recipient: e.sender} }

func (e *ends) layout(c mad.Codec) {
	mad.Field(c, 0, 0, 32, &e.sender)
	mad.Field(c, 4, 0, 32, &e.recipient)
}

// req asks for a connection.
type req struct {
	sender  commID
	service serviceID
	guid    verbs.GUID
	qpn     verbs.QPN
	psn     verbs.PSN // the first that the dialler expects to receive
	srq     bool

	transport            uint8
	retryCount, rnrRetry uint8
	// How long each side may take to answer a CM message, and how often to resend one.
	acceptorTimeout, diallerTimeout timeout
	maxResends                      uint8

	pkey                     verbs.PKey
	mtu                      verbs.MTU
	diallerLID, acceptorLID  verbs.LID
	diallerGID, acceptorGID  verbs.GID
	flowLabel                uint32
	rate, trafficClass       uint8
	hopLimit, sl, ackTimeout uint8
	subnetLocal              bool

	private [92]byte
}

func (*req) kind() (mad.Attribute, stats.Message) { return attributeREQ, stats.REQ }

func (m *req) layout(c mad.Codec) {
	mad.Field(c, 0, 0, 32, &m.sender)
	mad.Field(c, 8, 0, 64, &m.service)
	mad.Field(c, 16, 0, 64, &m.guid)
	mad.Field(c, 32, 0, 24, &m.qpn)
	mad.Field(c, 43, 0, 5, &m.acceptorTimeout)
	mad.Field(c, 43, 5, 2, &m.transport)
	mad.Field(c, 44, 0, 24, &m.psn)
	mad.Field(c, 47, 0, 5, &m.diallerTimeout)
	mad.Field(c, 47, 5, 3, &m.retryCount)
	mad.Field(c, 48, 0, 16, &m.pkey)
	mad.Field(c, 50, 0, 4, &m.mtu)
	mad.Field(c, 50, 5, 3, &m.rnrRetry)
	mad.Field(c, 51, 0, 4, &m.maxResends)
	mad.Flag(c, 51, 4, &m.srq)
	mad.Field(c, 52, 0, 16, &m.diallerLID)
	mad.Field(c, 54, 0, 16, &m.acceptorLID)
	mad.Bytes(c, 56, m.diallerGID[:])
	mad.Bytes(c, 72, m.acceptorGID[:])
	mad.Field(c, 88, 0, 20, &m.flowLabel)
	mad.Field(c, 91, 2, 6, &m.rate)
	mad.Field(c, 92, 0, 8, &m.trafficClass)
	mad.Field(c, 93, 0, 8, &m.hopLimit)
	mad.Field(c, 94, 0, 4, &m.sl)
	mad.Flag(c, 94, 4, &m.subnetLocal)
	mad.Field(c, 95, 0, 5, &m.ackTimeout)
	mad.Bytes(c, 140, m.private[:])
}

// mra says that a message arrived and that its answer may take until the timeout.
type mra struct {
	ends
	about   subject
	timeout timeout
}

func (*mra) kind() (mad.Attribute, stats.Message) { return attributeMRA, stats.MRA }

func (m *mra) layout(c mad.Codec) {
	m.ends.layout(c)
	mad.Field(c, 8, 0, 2, &m.about)
	mad.Field(c, 9, 0, 5, &m.timeout)
}

// rej refuses or gives up a connection.
type rej struct {
	ends
	about   subject
	reason  signalling.RejectReason
	infoLen uint8
	info    [72]byte // depends on the reason
	private [148]byte
}

func (*rej) kind() (mad.Attribute, stats.Message) { return attributeREJ, stats.REJ }

func (m *rej) layout(c mad.Codec) {
	m.ends.layout(c)
	mad.Field(c, 8, 0, 2, &m.about)
	mad.Field(c, 9, 0, 7, &m.infoLen)
	mad.Field(c, 10, 0, 16, &m.reason)
	mad.Bytes(c, 12, m.info[:])
	mad.Bytes(c, 84, m.private[:])
}

// rep accepts a connection.
type rep struct {
	ends
	qpn      verbs.QPN
	psn      verbs.PSN // the first that the acceptor expects to receive
	ackDelay uint8
	rnrRetry uint8
	srq      bool
	guid     verbs.GUID
	private  [196]byte
}

func (*rep) kind() (mad.Attribute, stats.Message) { return attributeREP, stats.REP }

func (m *rep) layout(c mad.Codec) {
	m.ends.layout(c)
	mad.Field(c, 12, 0, 24, &m.qpn)
	mad.Field(c, 20, 0, 24, &m.psn)
	mad.Field(c, 26, 0, 5, &m.ackDelay)
	mad.Field(c, 27, 0, 3, &m.rnrRetry)
	mad.Flag(c, 27, 3, &m.srq)
	mad.Field(c, 28, 0, 64, &m.guid)
	mad.Bytes(c, 36, m.private[:])
}

// rtu says that the dialler is ready.
type rtu struct {
	ends
	private [224]byte
}

func (*rtu) kind() (mad.Attribute, stats.Message) { return attributeRTU, stats.RTU }

func (m *rtu) layout(c mad.Codec) {
	m.ends.layout(c)
	mad.Bytes(c, 8, m.private[:])
}

// dreq ends a connection.
type dreq struct {
	ends
	recipientQPN verbs.QPN
}

func (*dreq) kind() (mad.Attribute, stats.Message) { return attributeDREQ, stats.DREQ }

func (m *dreq) layout(c mad.Codec) {
	m.ends.layout(c)
	mad.Field(c, 8, 0, 24, &m.recipientQPN)
}

// drep answers a dreq.
type drep struct{ ends }

func (*drep) kind() (mad.Attribute, stats.Message) { return attributeDREP, stats.DREP }
