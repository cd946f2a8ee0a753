package datapath

import (
	"errors"
	"fmt"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// pollBatch is the most completions handled, and buffers posted again, in one go.
const pollBatch = 32

// completionQueue is where one half's work requests end. Its failure is fatal to the worker.
type completionQueue struct {
	worker *Worker
	cq     hca.CQ
	armed  bool // until the worker takes its notification from the channel
	batch  [pollBatch]verbs.Completion
}

// poll returns the next completions, which the call after overwrites.
func (q *completionQueue) poll() []verbs.Completion {
	n, err := q.cq.Poll(q.batch[:])
	if err != nil {
		q.worker.fatal(fmt.Errorf("polling a completion queue: %w", err))
	}
	return q.batch[:n]
}

// arm has the next completion reported to the channel.
func (q *completionQueue) arm() bool {
	err := q.cq.Arm()
	if err != nil {
		q.worker.fatal(fmt.Errorf("arming a completion queue: %w", err))
	}
	q.armed = err == nil
	return q.armed
}

var errQPFailed = errors.New("the adapter put the queue pair in error")

func countError(counters *stats.Set, status verbs.Status) {
	class := stats.CompletionOther
	switch status {
	case verbs.StatusFlushed:
		return
	case verbs.StatusRetryExceeded:
		class = stats.CompletionRetryExceeded
	case verbs.StatusRNRRetryExceeded:
		class = stats.CompletionRNRRetryExceeded
	case verbs.StatusLocalLength:
		class = stats.CompletionLocalLength
	case verbs.StatusRemoteInvalid:
		class = stats.CompletionRemoteInvalid
	}
	counters.CompletionErrors[class].Add(1)
}

func explain(status verbs.Status) error {
	switch status {
	case verbs.StatusFlushed:
		return errQPFailed
	case verbs.StatusRetryExceeded:
		return errors.New("the peer stopped acknowledging (retry exceeded): it died, or the fabric loses its packets")
	case verbs.StatusRNRRetryExceeded:
		return errors.New("the peer had no receive buffer for too long (RNR retry exceeded)")
	case verbs.StatusLocalLength:
		return errors.New("the peer sent a message larger than any buffer")
	}
	return fmt.Errorf("a work request failed: %v", status)
}
