// Package segments asks a segmentd fleet for listeners' segments, and reads the answers as numbers.
package segments

import (
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"log"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"

	// Without these two, gRPC passes over the service config's health checks and outlier detection in silence.
	_ "google.golang.org/grpc/health"
	_ "google.golang.org/grpc/xds"

	pb "segmentd.example/lookup/segmentdv1"
)

//go:embed grpc-service-config.json
var serviceConfig string

const (
	fetchDeadline      = 2 * time.Second
	fetchGap           = 3 * time.Second
	maxDictionaryBytes = 256 << 20
)

// Client asks for one account. Make one, and share it among goroutines.
type Client struct {
	connection     *grpc.ClientConn
	service        pb.LookupServiceClient
	account, token string
	deadline       time.Duration
	dictionary     atomic.Pointer[dictionary]
	refreshing     atomic.Bool
}

// dictionary has each segment as FEED:SEGMENT_ID, at its number. With an empty name, answers come as text.
type dictionary struct {
	name     []byte
	segments []string
}

// Connect waits briefly for a replica and its dictionary, so that the first lookup need not. It succeeds without them.
func Connect(target, account, token string, deadline time.Duration) (*Client, error) {
	connection, err := grpc.NewClient(target,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(serviceConfig),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 2 * time.Second}))
	if err != nil {
		return nil, err
	}
	service := pb.NewLookupServiceClient(connection)
	c := &Client{connection: connection, service: service, account: account, token: token, deadline: deadline}
	c.dictionary.Store(&dictionary{})
	c.fetchDictionary()
	return c, nil
}

// Close ends the client's connections.
func (c *Client) Close() error {
	return c.connection.Close()
}

// Lookup returns the segments of the listener who has these ids, each as FEED:SEGMENT_ID, within the deadline.
func (c *Client) Lookup(ctx context.Context, ids []string) ([]string, error) {
	ctx, cancel := c.callContext(ctx, c.deadline)
	defer cancel()
	// The answer is read with the dictionary that the request named, even if a newer one has come since.
	held := c.dictionary.Load()
	answer, err := c.service.Lookup(ctx, &pb.LookupRequest{Account: c.account, Ids: ids, Dictionary: held.name})
	if err != nil {
		return nil, err
	}
	// Without one of its feeds, a listener would seem to be outside the segments that a campaign excludes.
	if len(answer.UnavailableFeeds) > 0 {
		return nil, fmt.Errorf("feeds are unavailable: %q", answer.UnavailableFeeds)
	}
	if answer.DictionaryOutdated || len(held.name) == 0 {
		c.refreshDictionary()
	}
	// Segments that the dictionary lacks come as text, so the answer is both parts together.
	found := segmentNames(answer.Feeds)
	for _, number := range answer.Numbers {
		if !bytes.Equal(answer.Dictionary, held.name) || int(number) >= len(held.segments) {
			return nil, fmt.Errorf("segment %d of dictionary %x is not in %x", number, answer.Dictionary, held.name)
		}
		found = append(found, held.segments[number])
	}
	return found, nil
}

// refreshDictionary fetches in the background, unless a fetch is under way or has just ended.
func (c *Client) refreshDictionary() {
	if c.refreshing.CompareAndSwap(false, true) {
		go func() {
			c.fetchDictionary()
			time.Sleep(fetchGap)
			c.refreshing.Store(false)
		}()
	}
}

func (c *Client) fetchDictionary() {
	ctx, cancel := c.callContext(context.Background(), fetchDeadline)
	defer cancel()
	request := &pb.GetDictionaryRequest{Account: c.account}
	answer, err := c.service.GetDictionary(ctx, request, grpc.MaxCallRecvMsgSize(maxDictionaryBytes))
	if err != nil {
		log.Printf("going on without a new dictionary: %v", err)
		return
	}
	c.dictionary.Store(&dictionary{name: answer.Name, segments: segmentNames(answer.Feeds)})
}

func (c *Client) callContext(ctx context.Context, deadline time.Duration) (context.Context, context.CancelFunc) {
	if c.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.token)
	}
	return context.WithTimeout(ctx, deadline)
}

func segmentNames(feeds []*pb.FeedSegments) []string {
	var names []string
	for _, feed := range feeds {
		for _, id := range feed.SegmentIds {
			names = append(names, feed.Feed+":"+id)
		}
	}
	return names
}
