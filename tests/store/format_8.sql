BEGIN TRANSACTION;
CREATE TABLE tasc_activity (
    namespace TEXT NOT NULL, slot BIGINT NOT NULL, runs BIGINT NOT NULL,
    failures BIGINT NOT NULL, timed BIGINT NOT NULL, lateness DOUBLE PRECISION NOT NULL,
    waiting BIGINT NOT NULL, stored_waiting BIGINT NOT NULL,
    PRIMARY KEY (namespace, slot));
CREATE TABLE tasc_clock (namespace TEXT NOT NULL PRIMARY KEY, kind TEXT NOT NULL);
INSERT INTO "tasc_clock" VALUES('"tasc"','manual');
CREATE TABLE tasc_declared (
    namespace TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, session TEXT NOT NULL,
    withdrawn INTEGER NOT NULL DEFAULT 0, settings TEXT NOT NULL DEFAULT '',
    cluster_size INTEGER, rate DOUBLE PRECISION, burst DOUBLE PRECISION, partition_size INTEGER,
    PRIMARY KEY (namespace, kind, name, session));
INSERT INTO "tasc_declared" VALUES('"tasc"','scheduler','"Cart"','nodee13f1adb78b3af',1,'{"schedule":"never","zone":"UTC","takes_mail":true}',NULL,NULL,NULL,NULL);
INSERT INTO "tasc_declared" VALUES('"tasc"','scheduler','"Count"','nodee13f1adb78b3af',1,'{"schedule":"3600.0","zone":"UTC","takes_mail":false}',NULL,NULL,NULL,NULL);
CREATE TABLE tasc_event (
    number INTEGER PRIMARY KEY AUTOINCREMENT, writer TEXT NOT NULL, turn BIGINT NOT NULL,
    written BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, token TEXT NOT NULL,
    changes TEXT NOT NULL, messages TEXT NOT NULL, UNIQUE (writer, turn));
INSERT INTO "tasc_event" VALUES(2,'nodee13f1adb78b3af',1,104,1.79894995912498092656e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(3,'nodee13f1adb78b3af',2,208,1.79894995912799835206e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(4,'nodee13f1adb78b3af',3,312,1.79894995913898205755e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(5,'nodee13f1adb78b3af',4,416,1.79894995915600061416e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(6,'nodee13f1adb78b3af',5,520,1.79894995916098952293e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(7,'nodee13f1adb78b3af',6,1001,1.79894995916300106048e+09,'','[]','[{"key":"\"Cart\"\t42","id":42,"change":"crashed","error":["AttributeError","''int'' object has no attribute ''upper''","Traceback (most recent call last):\n  File \"tests/store/test_format_8.py\", line 48, in on_receive\n    items = [*(items or []), message.upper()]\n                             ^^^^^^^^^^^^^\nAttributeError: ''int'' object has no attribute ''upper''\n"]}]');
INSERT INTO "tasc_event" VALUES(8,'nodee13f1adb78b3af',7,1105,1.79894995917000174523e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(9,'nodee13f1adb78b3af',8,1209,1.79894995917201328278e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(10,'nodee13f1adb78b3af',9,1313,1.79894995918098545071e+09,'','[]','[]');
INSERT INTO "tasc_event" VALUES(11,'nodee13f1adb78b3af',10,1417,1.79894995918798589707e+09,'','[]','[]');
CREATE TABLE tasc_format (version INTEGER NOT NULL);
INSERT INTO "tasc_format" VALUES(8);
CREATE TABLE tasc_job (
    id TEXT PRIMARY KEY, namespace TEXT NOT NULL, pool TEXT NOT NULL, handler TEXT,
    status TEXT NOT NULL, priority INTEGER NOT NULL, due DOUBLE PRECISION NOT NULL,
    first_due DOUBLE PRECISION NOT NULL, deadline DOUBLE PRECISION,
    claim INTEGER NOT NULL DEFAULT 0, owner TEXT, outcome TEXT, ended DOUBLE PRECISION,
    attempts INTEGER NOT NULL DEFAULT 0, error TEXT, own_attempts INTEGER, own_error TEXT,
    lost INTEGER NOT NULL DEFAULT 0, suspect INTEGER NOT NULL DEFAULT 0,
    grp TEXT, on_error TEXT, undo INTEGER NOT NULL, doubt INTEGER NOT NULL DEFAULT 0,
    abandoned TEXT NOT NULL DEFAULT '', abandoned_until DOUBLE PRECISION, unknown INTEGER,
    reason TEXT, to_settle INTEGER, retention DOUBLE PRECISION, purge_at DOUBLE PRECISION,
    history TEXT NOT NULL, options TEXT, takes TEXT, args TEXT, result TEXT
, part TEXT, place BIGINT, same_as TEXT, last_repeat TEXT, waits_under INTEGER, short_error TEXT, progress TEXT, saves BIGINT, errors TEXT, on_failure TEXT, due_hook TEXT, earlier_attempts INTEGER, ahead INTEGER, given_up DOUBLE PRECISION);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f618-7855-84ee-ad3f36cec6ea','"tasc"','default','note','success',0,1735693200.0,1735693200.0,NULL,2,NULL,'success',1735693200.0,1,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,2592000.0,1738285200.0,'waiting@1735693200.0 doing@1735693200.0 success@1735693200.0',NULL,NULL,'[[{"dataclass":["Order",{"total":{"Decimal":"9.50"}},{"mark":"3974ac5d"}]}]]','{"dataclass":["Order",{"total":{"Decimal":"9.50"}},{"mark":"3974ac5d"}]}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f61e-7855-84ee-ad3f36cec6eb','"tasc"','default',NULL,'open',0,1735693200.0,1735693200.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,'01a2d9c5-f61e-7855-84ee-ad3f36cec6eb','undo',0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'open@1735693200.0',NULL,NULL,'"group saga of charge, export"',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f61e-7855-84ee-ad3f36cec6ec','"tasc"','default','charge','success',0,1735693200.0,1735693200.0,NULL,2,NULL,'success',1735693200.0,1,NULL,NULL,NULL,0,0,'01a2d9c5-f61e-7855-84ee-ad3f36cec6eb',NULL,1,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735693200.0 doing@1735693200.0 success@1735693200.0','{"undo":"refund"}',NULL,NULL,'"payment"',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f61f-7855-84ee-ad3f36cec6ed','"tasc"','default','export','retrying',0,1.73569371010369920727e+09,1735693200.0,NULL,2,NULL,NULL,NULL,1,'["ValueError","no room","Traceback (most recent call last):\n  File \"tests/store/test_format_8.py\", line 43, in export\n    raise ValueError(\"no room\")\nValueError: no room\n"]',NULL,NULL,0,0,'01a2d9c5-f61e-7855-84ee-ad3f36cec6eb',NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'queued@1735693200.0 waiting@1735693200.0 doing@1735693200.0 retrying@1735693200.0','{"backoff":600.0,"retries":1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"tuple":[1,2]}',1,'[1,1735693200.0,"a","[\"ValueError\",\"no room\",\"Traceback (most recent call last):\\n  File \\\"tests/store/test_format_8.py\\\", line 43, in export\\n    raise ValueError(\\\"no room\\\")\\nValueError: no room\\n\"]"]
',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f64f-7855-84ee-ad3f36cec6ee','"tasc"','default','note','waiting',0,1.73569320000000095372e+09,1735693200.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735693200.0',NULL,NULL,'[["first"]]',NULL,'acme',1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f655-7855-84ee-ad3f36cec6ef','"tasc"','default','note','delayed',0,1735695000.0,1735695000.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'delayed@1735693200.0',NULL,NULL,'[["second edit"]]',NULL,NULL,NULL,NULL,'01a2d9c5-f664-7855-84ee-ad3f36cec6f1',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2d9c5-f65d-7855-84ee-ad3f36cec6f0','"tasc"','default','note','parked',0,1735693200.0,1735693200.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735693200.0',NULL,NULL,'[["second"]]',NULL,'acme',2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE tasc_job_edge (
    parent TEXT NOT NULL, child TEXT NOT NULL, must_succeed INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (parent, child));
INSERT INTO "tasc_job_edge" VALUES('01a2d9c5-f61e-7855-84ee-ad3f36cec6ec','01a2d9c5-f61f-7855-84ee-ad3f36cec6ed',1,'met');
CREATE TABLE tasc_job_format (
    version INTEGER NOT NULL, oldest INTEGER NOT NULL);
INSERT INTO "tasc_job_format" VALUES(4,4);
CREATE TABLE tasc_job_key (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL,
    function TEXT NOT NULL DEFAULT '', module TEXT NOT NULL DEFAULT '',
    namesake TEXT NOT NULL DEFAULT '', PRIMARY KEY (namespace, pool, key, function, namesake));
INSERT INTO "tasc_job_key" VALUES('"tasc"','default','once "order"','01a2d9c5-f618-7855-84ee-ad3f36cec6ea','note','','');
INSERT INTO "tasc_job_key" VALUES('"tasc"','default','group "saga"','01a2d9c5-f61e-7855-84ee-ad3f36cec6eb','','','');
INSERT INTO "tasc_job_key" VALUES('"tasc"','default','"page"','01a2d9c5-f655-7855-84ee-ad3f36cec6ef','note','','');
CREATE TABLE tasc_job_knock (number INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, pool TEXT NOT NULL, part TEXT  NOT NULL,
    taken INTEGER NOT NULL DEFAULT 0);
CREATE TABLE tasc_job_pool (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, paused INTEGER NOT NULL DEFAULT 0,
    tokens DOUBLE PRECISION, filled DOUBLE PRECISION,
    keep DOUBLE PRECISION, retention DOUBLE PRECISION,
    PRIMARY KEY (namespace, pool));
INSERT INTO "tasc_job_pool" VALUES('"tasc"','default',1,NULL,1735689600.0,86400.0,NULL);
CREATE TABLE tasc_job_unsuccessful (
    id TEXT PRIMARY KEY, namespace TEXT NOT NULL, purged DOUBLE PRECISION NOT NULL);
CREATE TABLE tasc_job_want (number INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL,
    function TEXT NOT NULL, module TEXT NOT NULL, job TEXT NOT NULL, predecessor TEXT,
    debounce DOUBLE PRECISION, taken INTEGER NOT NULL DEFAULT 0);
CREATE TABLE tasc_mail (id INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, key TEXT  NOT NULL, box TEXT NOT NULL,
    arrives BIGINT NOT NULL DEFAULT 0, due BIGINT, once TEXT, size INTEGER NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0, lost INTEGER NOT NULL DEFAULT 0, died BIGINT, error TEXT,
    task_id TEXT NOT NULL, body TEXT NOT NULL);
INSERT INTO "tasc_mail" VALUES(4,'"tasc"','"tasc"	"Cart"	42','dead',1735689600000,NULL,NULL,1,1,0,1735689600000,'["AttributeError","''int'' object has no attribute ''upper''","Traceback (most recent call last):\n  File \"tests/store/test_format_8.py\", line 48, in on_receive\n    items = [*(items or []), message.upper()]\n                             ^^^^^^^^^^^^^\nAttributeError: ''int'' object has no attribute ''upper''\n"]','42','7');
INSERT INTO "tasc_mail" VALUES(5,'"tasc"','','done',0,1735693810000,'01a2d9c5-f610-7855-84ee-ad3f36cec6e8',0,0,0,NULL,NULL,'','a5c6b9fc0a7255ff');
INSERT INTO "tasc_mail" VALUES(6,'"tasc"','"tasc"	"Cart"	42','parked',1735693200000,NULL,NULL,7,0,0,NULL,NULL,'42','"shoes"');
INSERT INTO "tasc_mail" VALUES(7,'"tasc"','','done',0,1735693810000,'01a2d9c5-f614-7855-84ee-ad3f36cec6e9',0,0,0,NULL,NULL,'','4ef8658bc8e6e215');
INSERT INTO "tasc_mail" VALUES(8,'"tasc"','"tasc"	"Cart"	42','delayed',1735696800000,1735696800000,NULL,5,0,0,NULL,NULL,'42','"hat"');
CREATE TABLE tasc_rate (
    namespace TEXT NOT NULL, scheduler TEXT NOT NULL, booked_until DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (namespace, scheduler));
CREATE TABLE tasc_request (
    key TEXT  NOT NULL, ticket TEXT NOT NULL, place BIGINT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (key, ticket)
);
CREATE TABLE tasc_run (
    namespace TEXT NOT NULL, task TEXT  NOT NULL, failed INTEGER NOT NULL,
    number BIGINT NOT NULL, scheduler TEXT  NOT NULL, position BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (namespace, task, failed, number));
INSERT INTO "tasc_run" VALUES('"tasc"','"Cart"	42',0,1,'"Cart"',100663296,'[42,1735689600.0,1735689600.0,0.0,1,"a","ok",null]');
INSERT INTO "tasc_run" VALUES('"tasc"','"Cart"	42',1,1,'"Cart"',117440512,'[42,1735689600.0,1735689600.0,0.0,1,"a","crashed","Traceback (most recent call last):\n  File \"tests/store/test_format_8.py\", line 48, in on_receive\n    items = [*(items or []), message.upper()]\n                             ^^^^^^^^^^^^^\nAttributeError: ''int'' object has no attribute ''upper''\n"]');
INSERT INTO "tasc_run" VALUES('"tasc"','"Count"	"hourly"',0,1,'"Count"',150994944,'["hourly",1735693200.0,1735693200.0,0.0,1,"a","ok",null]');
CREATE TABLE tasc_run_ended (
    namespace TEXT NOT NULL, task TEXT  NOT NULL, ended DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (namespace, task));
CREATE TABLE tasc_session (
    namespace TEXT NOT NULL, id TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
    holds_lock BOOLEAN NOT NULL, name TEXT NOT NULL DEFAULT '', lease DOUBLE PRECISION NOT NULL DEFAULT 1, started DOUBLE PRECISION NOT NULL DEFAULT 0, ended DOUBLE PRECISION, declared INTEGER NOT NULL DEFAULT 0, caught_up DOUBLE PRECISION NOT NULL DEFAULT 0, turn BIGINT NOT NULL DEFAULT 0, written BIGINT NOT NULL DEFAULT 0, returned BIGINT NOT NULL DEFAULT 0, failed BIGINT NOT NULL DEFAULT 0, last_slot BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (namespace, id));
INSERT INTO "tasc_session" VALUES('"tasc"','nodee13f1adb78b3af',0.0,0,'a',5.0,1.79894995908100605009e+09,1.79894995928800559043e+09,3,1.79894995927999925612e+09,10,1417,2,1,173569321);
CREATE TABLE tasc_task (
    key TEXT  NOT NULL PRIMARY KEY, scheduler TEXT NOT NULL, edition BIGINT NOT NULL,
    status TEXT NOT NULL, owner TEXT NOT NULL DEFAULT '', claim BIGINT NOT NULL DEFAULT 0,
    wake BIGINT, plan TEXT NOT NULL DEFAULT '', planned DOUBLE PRECISION NOT NULL DEFAULT 0,
    failing INTEGER NOT NULL DEFAULT 0, roster TEXT NOT NULL, progress TEXT NOT NULL
);
INSERT INTO "tasc_task" VALUES('"tasc"	"Count"	{"tuple":["tokyo",1]}','"tasc"	"Count"',4556432117637191,'active','nodee13f1adb78b3af',4556432117637191,NULL,'',0.0,0,'{"id":{"tuple":["tokyo",1]},"sessions":["nodee13f1adb78b3af"],"schedule":{"cron":"0 9 * * *","timezone":"Asia/Tokyo"},"rescheduled_at":1735689600.0}','{"epoch":5954985231872976,"schedule":"0 9 * * * Asia/Tokyo","due":1735776000.0,"interval":null,"args":{"tuple":[]},"state":null,"detached":true,"own":{"cron":"0 9 * * *","timezone":"Asia/Tokyo"},"as_of":1735689600.0}');
INSERT INTO "tasc_task" VALUES('"tasc"	"Count"	"hourly"','"tasc"	"Count"',6670779673505905,'active','nodee13f1adb78b3af',6670779673505905,NULL,'',0.0,0,'{"id":"hourly","sessions":["nodee13f1adb78b3af"]}','{"epoch":5954985231872977,"schedule":"3600.0","due":1735696800.0,"interval":3600.0,"args":{"tuple":[]},"state":1,"number":1,"detached":true,"as_of":1735693200.0,"succeeded_at":1735693200.0}');
INSERT INTO "tasc_task" VALUES('"tasc"	"Cart"	42','"tasc"	"Cart"',5368666880700682,'paused','nodee13f1adb78b3af',5368666880699676,NULL,'',0.0,1,'{"id":42,"sessions":["nodee13f1adb78b3af"],"paused":true}','{"epoch":38851787784887603,"schedule":"never","due":null,"interval":null,"args":{"tuple":[]},"state":["SOCKS"],"detached":true,"succeeded_at":1735689600.0,"backoff_ends":1735689600.1,"is_failing":true}');
CREATE INDEX tasc_run_newest
    ON tasc_run (namespace, scheduler, failed, position) WHERE position >= 0;
CREATE INDEX tasc_run_oldest ON tasc_run_ended (namespace, ended);
CREATE INDEX tasc_job_ready
    ON tasc_job (namespace, pool, suspect, priority DESC, due, id) WHERE status = 'waiting';
CREATE INDEX tasc_job_timed ON tasc_job (namespace, due)
    WHERE (status = 'delayed' OR status = 'retrying' OR status = 'reschedule');
CREATE INDEX tasc_job_held ON tasc_job (namespace, pool, owner)
    WHERE status = 'doing';
CREATE INDEX tasc_job_blocked ON tasc_job (namespace, pool)
    WHERE status = 'blocked';
CREATE INDEX tasc_job_deadline ON tasc_job (namespace, deadline)
    WHERE deadline IS NOT NULL AND outcome IS NULL AND status <> 'doing';
CREATE INDEX tasc_job_unsettled ON tasc_job (namespace, to_settle)
    WHERE to_settle IS NOT NULL;
CREATE INDEX tasc_job_member ON tasc_job (grp, status)
    WHERE grp IS NOT NULL;
CREATE INDEX tasc_job_owed ON tasc_job (grp, id)
    WHERE undo > 0 AND status IN ('success', 'error', 'cancelled', 'undoing')
    AND (result IS NOT NULL OR (undo = 2 AND (doubt = 1 OR abandoned <> '')));
CREATE INDEX tasc_job_listed ON tasc_job (namespace, pool, status, id)
    WHERE status <> 'waiting' AND status <> 'doing' AND lost >= 0;
CREATE INDEX tasc_job_ended ON tasc_job (namespace, purge_at)
    WHERE purge_at IS NOT NULL;
CREATE INDEX tasc_job_edge_child ON tasc_job_edge (child, state);
CREATE INDEX tasc_job_unsuccessful_purged ON tasc_job_unsuccessful (namespace, purged);
CREATE INDEX tasc_job_key_job ON tasc_job_key (job);
CREATE INDEX tasc_job_by_function
    ON tasc_job (namespace, pool, suspect, handler, priority DESC, due, id)
    WHERE status || '' = 'waiting';
CREATE INDEX tasc_task_wake ON tasc_task (scheduler, wake)
    WHERE owner = '' AND wake IS NOT NULL;
CREATE INDEX tasc_task_owned ON tasc_task (owner, wake) WHERE owner <> '';
CREATE INDEX tasc_task_plan ON tasc_task (scheduler, plan, planned) WHERE plan <> '';
CREATE INDEX tasc_task_status ON tasc_task (status, (key || ''));
CREATE INDEX tasc_task_failing ON tasc_task ((key || '')) WHERE failing = 1;
CREATE INDEX tasc_mail_line ON tasc_mail (box, key, id) WHERE box <> 'done';
CREATE INDEX tasc_mail_due ON tasc_mail (namespace, due) WHERE due IS NOT NULL;
CREATE UNIQUE INDEX tasc_mail_once ON tasc_mail (key, once) WHERE once IS NOT NULL;
CREATE INDEX tasc_job_group ON tasc_job (namespace, pool, status, id)
    WHERE handler IS NULL;
CREATE INDEX tasc_job_lingering ON tasc_job (namespace, owner)
    WHERE owner IS NOT NULL AND status <> 'doing';
CREATE INDEX tasc_job_timed_by_pool ON tasc_job (namespace, pool, due)
    WHERE status || '' IN ('delayed', 'retrying', 'reschedule');
CREATE INDEX tasc_job_line ON tasc_job (namespace, pool, part, priority DESC, place, id)
    WHERE part IS NOT NULL AND status IN ('parked', 'queued', 'wanting');
CREATE INDEX tasc_job_seated ON tasc_job (namespace, pool, part)
    WHERE part IS NOT NULL AND ((outcome IS NOT NULL AND to_settle > 0)
    OR (outcome IS NULL AND status IN ('waiting', 'doing', 'retrying', 'reschedule')));
CREATE INDEX tasc_job_knock_next ON tasc_job_knock (namespace, pool, taken, part);
CREATE INDEX tasc_job_want_next ON tasc_job_want (namespace, taken, number);
CREATE INDEX tasc_job_want_key ON tasc_job_want (key, namespace, pool, function, number)
    WHERE debounce IS NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tasc_event',11);
INSERT INTO "sqlite_sequence" VALUES('tasc_mail',8);
INSERT INTO "sqlite_sequence" VALUES('tasc_job_knock',2);
COMMIT;
