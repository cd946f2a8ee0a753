package verbs

/*
#cgo noescape batch_post_send
#cgo nocallback batch_post_send
#cgo noescape batch_post_recv
#cgo nocallback batch_post_recv
#cgo noescape batch_poll
#cgo nocallback batch_poll
#cgo nocallback batch_arm
#cgo nocallback batch_take
#include <errno.h>
#include "batch.h"
*/
import "C"

import "unsafe"

// C reads Buf as a number. That is sound for Go memory too: the slice of requests keeps it
// alive, the heap does not move, and nor does a stack during a call that never calls back.
// Each line below fails to compile if the two sides' layouts differ.
var (
	_ [unsafe.Sizeof(Send{})]byte                   = [C.sizeof_struct_go_send]byte{}
	_ [unsafe.Offsetof(Send{}.Buf)]byte             = [unsafe.Offsetof(C.struct_go_send{}.buf)]byte{}
	_ [unsafe.Offsetof(Send{}.LKey)]byte            = [unsafe.Offsetof(C.struct_go_send{}.lkey)]byte{}
	_ [unsafe.Offsetof(Send{}.Signaled)]byte        = [unsafe.Offsetof(C.struct_go_send{}.signaled)]byte{}
	_ [unsafe.Offsetof(Send{}.Inline)]byte          = [unsafe.Offsetof(C.struct_go_send{}.inlined)]byte{}
	_ [unsafe.Sizeof(Recv{})]byte                   = [C.sizeof_struct_go_recv]byte{}
	_ [unsafe.Offsetof(Recv{}.Buf)]byte             = [unsafe.Offsetof(C.struct_go_recv{}.buf)]byte{}
	_ [unsafe.Offsetof(Recv{}.LKey)]byte            = [unsafe.Offsetof(C.struct_go_recv{}.lkey)]byte{}
	_ [unsafe.Sizeof(Completion{})]byte             = [C.sizeof_struct_go_completion]byte{}
	_ [unsafe.Offsetof(Completion{}.Len)]byte       = [unsafe.Offsetof(C.struct_go_completion{}.len)]byte{}
	_ [unsafe.Offsetof(Completion{}.QPN)]byte       = [unsafe.Offsetof(C.struct_go_completion{}.qpn)]byte{}
	_ [unsafe.Offsetof(Completion{}.Status)]byte    = [unsafe.Offsetof(C.struct_go_completion{}.status)]byte{}
	_ [unsafe.Offsetof(Completion{}.HasGRH)]byte    = [unsafe.Offsetof(C.struct_go_completion{}.has_grh)]byte{}
	_ [unsafe.Offsetof(Completion{}.SourceLID)]byte = [unsafe.Offsetof(C.struct_go_completion{}.source_lid)]byte{}
	_ [unsafe.Offsetof(Completion{}.SourceQPN)]byte = [unsafe.Offsetof(C.struct_go_completion{}.source_qpn)]byte{}
)

// PostSend posts to a connected queue pair and returns how many requests, from the front, were posted.
func (q *QP) PostSend(sends []Send) (int, error) {
	if q.typ != RC {
		return 0, check("ibv_post_send", C.int(C.EINVAL))
	}
	return q.postSend(sends, nil, 0, 0)
}

// PostSendTo posts datagrams and returns how many requests, from the front, were posted.
func (q *QP) PostSendTo(to *AH, qpn QPN, qkey QKey, sends []Send) (int, error) {
	if to == nil || to.ah == nil {
		return 0, errClosed("ibv_post_send")
	}
	return q.postSend(sends, to.ah, qpn, qkey)
}

func (q *QP) postSend(sends []Send, ah *C.struct_ibv_ah, qpn QPN, qkey QKey) (int, error) {
	if q.qp == nil {
		return 0, errClosed("ibv_post_send")
	}
	first := (*C.struct_go_send)(unsafe.Pointer(unsafe.SliceData(sends)))
	result := C.batch_post_send(q.qp, first, C.size_t(len(sends)), ah, C.uint32_t(qpn), C.uint32_t(qkey))
	return int(result.done), check("ibv_post_send", result.error)
}

// PostRecv returns how many requests, from the front, were posted.
func (q *QP) PostRecv(recvs []Recv) (int, error) {
	if q.shared {
		return 0, check("ibv_post_recv", C.int(C.EINVAL))
	}
	return postRecv("ibv_post_recv", q.qp, nil, recvs)
}

// PostRecv returns how many requests, from the front, were posted.
func (s *SRQ) PostRecv(recvs []Recv) (int, error) {
	return postRecv("ibv_post_srq_recv", nil, s.srq, recvs)
}

func postRecv(op string, qp *C.struct_ibv_qp, srq *C.struct_ibv_srq, recvs []Recv) (int, error) {
	if qp == nil && srq == nil {
		return 0, errClosed(op)
	}
	first := (*C.struct_go_recv)(unsafe.Pointer(unsafe.SliceData(recvs)))
	result := C.batch_post_recv(qp, srq, first, C.size_t(len(recvs)))
	return int(result.done), check(op, result.error)
}

// Poll fills into from the front and returns the count.
func (c *CQ) Poll(into []Completion) (int, error) {
	if c.cq == nil {
		return 0, errClosed("ibv_poll_cq")
	}
	first := (*C.struct_go_completion)(unsafe.Pointer(unsafe.SliceData(into)))
	result := C.batch_poll(c.cq, first, C.size_t(len(into)))
	return int(result.done), check("ibv_poll_cq", result.error)
}

// Arm asks for one notification, for the next completion added after this call.
func (c *CQ) Arm() error {
	if c.cq == nil {
		return errClosed("ibv_req_notify_cq")
	}
	return check("ibv_req_notify_cq", C.batch_arm(c.cq))
}

// Take consumes one notification without blocking and returns the CQ that it disarmed,
// or nil if none was pending.
func (c *Channel) Take() (*CQ, error) {
	if c.channel == nil {
		return nil, errClosed("ibv_get_cq_event")
	}
	taken := C.batch_take(c.channel)
	if taken.cq == nil {
		return nil, check("ibv_get_cq_event", taken.error)
	}
	return (*c.cqs.Load())[taken.cq], nil
}
