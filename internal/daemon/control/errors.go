package control

import (
	"errors"
	"net/http"

	"ipoibd/internal/config"
)

// ErrNotRunning means that no daemon matches a Target.
var ErrNotRunning = errors.New("no ipoibd is running")

// remoteError is a Handler's error as the client sees it.
type remoteError struct {
	code int
	text string
}

func (e remoteError) Error() string { return e.text }

func (e remoteError) Is(target error) bool {
	return target == config.ErrInvalid && e.code == http.StatusUnprocessableEntity
}

func statusCode(err error) int {
	if errors.Is(err, config.ErrInvalid) {
		return http.StatusUnprocessableEntity
	}
	return http.StatusInternalServerError
}
